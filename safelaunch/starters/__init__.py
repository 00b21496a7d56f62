"""The three ways to start ranks, behind one interface: by ourselves, by srun, by torchrun."""

from ..base.launch import Starts
from ..plan import Plan
from .local import Local
from .srun import Srun
from .starter import Starter
from .torchrun import Torchrun


def starter_for(plan: Plan) -> type[Starter]:
    if plan.starts is Starts.TORCHRUN:
        return Torchrun
    return Local if plan.starts is not Starts.SRUN else Srun
