"""Rules about a script that wants other ranks than were launched. They apply at once."""

from __future__ import annotations

from ..base.errors import REFUSED
from ..model.evidence import Evidence, Launch, Shape
from ..model.verdict import Detail, Verdict
from .blame import blameless


def misfit(evidence: Evidence) -> Verdict | None:
    if not evidence.launch.world:
        return None
    verdict = _wrong_shape(evidence) or _ranks_alone(evidence) or _groups_of_their_own(evidence)
    return verdict and verdict._replace(outcome="refused", exit_code=REFUSED)


def fits(shape: Shape, launch: Launch) -> bool:
    if not shape.distributed:
        return True
    if shape.environment == "SLURMEnvironment" and shape.nodes != launch.nodes:
        return False
    return shape.devices * shape.nodes == launch.world


def _wrong_shape(evidence: Evidence) -> Verdict | None:
    launch = evidence.launch
    for rank in evidence.ranks:
        shape = rank.condition.shape
        # Lightning's fallback environment means that the script has hidden the launch from it.
        if shape and shape.environment != "LightningEnvironment" and not fits(shape, launch):
            return blameless("wrong-shape", [rank], shape.stack)
    return None


def _all_ours(evidence: Evidence) -> bool:
    return evidence.launch.ours and len(evidence.ranks) == evidence.launch.world > 1


def _ranks_alone(evidence: Evidence) -> Verdict | None:
    conditions = (rank.condition for rank in evidence.ranks)
    if not _all_ours(evidence) or not all(
        each.shape and each.shape.trains_alone and not each.join for each in conditions
    ):
        return None
    shape = evidence.ranks[0].condition.shape
    assert shape
    return blameless("ranks-alone", evidence.ranks, shape.stack)


def _groups_of_their_own(evidence: Evidence) -> Verdict | None:
    if not _all_ours(evidence):
        return None
    places = [rank.condition.own_group for rank in evidence.ranks if rank.condition.own_group]
    # Such groups often collide on their port before the last of them has begun.
    if len(places) < (1 if any(r.condition.code for r in evidence.ranks) else len(evidence.ranks)):
        return None
    return blameless("wrong-shape", evidence.ranks, places[0])._replace(detail=Detail.OWN_GROUPS)
