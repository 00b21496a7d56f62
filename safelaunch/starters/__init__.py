"""The three ways to start ranks, behind one interface: by ourselves, by srun, by torchrun."""

from ..plan import SRUN, TORCHRUN, Plan
from .local import Local
from .srun import Srun
from .starter import Starter
from .torchrun import Torchrun


def starter_for(plan: Plan) -> type[Starter]:
    if plan.via not in (SRUN, TORCHRUN):
        return Local
    return Srun if plan.via == SRUN else Torchrun
