"""The three ways to start ranks, behind one interface: by ourselves, by srun, by torchrun."""

from ..plan import Plan
from .local import Local
from .srun import Srun
from .starter import Starter
from .torchrun import Torchrun


def starter_for(plan: Plan) -> type[Starter]:
    if plan.has_agent:
        return Torchrun
    return Local if plan.is_local else Srun
