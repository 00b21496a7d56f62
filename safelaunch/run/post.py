"""What a supervisor has to work with in one attempt, and how that attempt ends."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from ..model.evidence import Evidence
from ..model.verdict import Verdict

if TYPE_CHECKING:
    from ..base.loop import Loop
    from ..link.link import Team
    from ..plan.request import Request
    from ..process.signals import Signals
    from .group import Group


class Post(NamedTuple):
    request: Request
    loop: Loop
    signals: Signals
    group: Group
    team: Team

    @property
    def shares_a_fate_from_the_start(self) -> bool:
        plan = self.request.plan
        return plan.launch.ours or plan.copies == 1 or self.team.under_our_srun


class Ending(NamedTuple):
    code: int
    verdict: Verdict | None = None  # None: it is for another supervisor to report
    evidence: Evidence = Evidence(0, ())
    again: bool = False
