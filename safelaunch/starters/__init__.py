"""The three ways to start ranks, behind one interface: directly, through srun, through torchrun.

A starter only starts processes. A watcher (watchers/) then samples, signals and ends them. The two
are separate so that the ranks can start before the watching code has been imported.
"""

from ..base.launch import Starts
from ..plan import Plan
from .local import Local
from .srun import Srun
from .starter import Starter
from .torchrun import Torchrun


def starter_for(plan: Plan) -> type[Starter]:
    """Return the class of starter that carries out this plan."""
    if plan.starts is Starts.TORCHRUN:
        return Torchrun
    if plan.starts is Starts.SRUN:
        return Srun
    return Local
