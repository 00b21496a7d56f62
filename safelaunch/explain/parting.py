"""Where two sides of a mismatch parted, from their past calls. It only shapes the report."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from ..model import (
    CallSite,
    Detail,
    Evidence,
    History,
    Inspection,
    Rank,
    Stack,
    Verdict,
    numbers,
)
from . import aborts, contrast, sides, ways
from .blocks import is_guarded
from .mismatch import call_of, path_of
from .stacks import are_one, is_a_frameworks, is_at_backward, users_frame
from .ways import Branch, Parting, Way


def find(verdict: Verdict, evidence: Evidence) -> Parting | None:
    """Between the culprits and the largest other side, or that which a new group lacks."""
    if verdict.detail is Detail.CALL_ABORTED:
        return ways.of(*aborts.branches(verdict, evidence))
    found = [side for side in sides.of(verdict, evidence) if side[0].inside]
    if verdict.cause != "collective-mismatch" or len(found) < 2:
        return None
    members = sides.awaited_members(evidence)
    pair = found[0], max(found[1:], key=lambda side: (side[0].number in members, len(side)))
    ours, theirs = map(_as_it_stands, pair)
    if any(side[0].inside == "new_group" for side in pair):
        pasts = ours.inspection.groups_made, theirs.inspection.groups_made
    else:
        pasts = ours.inspection.history, theirs.inspection.history
    return _from_histories(ours, theirs, *pasts) or ways.of(ours, theirs)


def _as_it_stands(side: list[Rank]) -> Branch:
    condition = side[0].condition
    site = CallSite(call_of(side[0]), condition.issued_at or path_of(side[0]))
    return Branch(numbers(side), site, condition.inspection or Inspection(), condition.stack)


def _from_histories(ours: Branch, theirs: Branch, *pasts: History) -> Parting | None:
    if not any(past.calls for past in pasts):
        return None
    a, b = _in_common(pasts, (ours, theirs))
    at = _first_difference(a, b)
    is_whole = all(past.is_whole for past in pasts)
    if at == len(a) == len(b) > 0 and are_one(a[-1].stack, ours.site.stack, theirs.site.stack):
        at -= 1  # The calls that are pending come from one line.
    elif not (a or b or is_whole):
        return None

    def went_on(branch: Branch, own: list[CallSite], others: list[CallSite]) -> Branch:
        site = next(iter(own[at:]), branch.site)
        return branch._replace(site=site, counts=(own.count(site) or 1, others.count(site)))

    return ways.of(went_on(ours, a, b), went_on(theirs, b, a), a[:at])._replace(is_whole=is_whole)


def _in_common(pasts: Sequence[History], branches: Sequence[Branch]) -> list[list[CallSite]]:
    """Each one's calls on the groups that both use, from where both records begin."""
    firsts = [{group: number for group, number, _ in reversed(past.calls)} for past in pasts]
    starts = {g: max(firsts[0][g], firsts[1][g]) for g in firsts[0].keys() & firsts[1].keys()}
    # A line's text may have been read in time for only one of them.
    alike = {_lines_of(site): site for past in pasts for site in past.sites}
    found = []
    for past, branch in zip(pasts, branches):
        sites = [alike[_lines_of(site)] for site in past.sites]
        # On a GPU, the backward pass runs in a thread that has no frames.
        sites = [site._replace(stack=site.stack or _backward_of(*branches)) for site in sites]
        rows = [row for row in past.calls if row[1] >= starts.get(row[0], row[1] + 1)]
        if past.calls and past.calls[-1] not in rows[-1:] and branch.site.operation != "new_group":
            rows += past.calls[-1:]
        found.append([sites[site] for _, _, site in rows if 0 <= site < len(sites)])
    return found


def _lines_of(site: CallSite) -> object:
    return site.operation, *(frame[:2] for frame in site.stack)


def _backward_of(*branches: Branch) -> Stack:
    return next(filter(is_at_backward, (branch.site.stack for branch in branches)), ())


def _first_difference(a: list[CallSite], b: list[CallSite]) -> int:
    """Ranks may make one call from two lines on purpose, as with `if rank == 0` and `else`."""
    pairs = list(zip(a, b))
    partners = Counter(site for pair in set(pairs) for site in pair)
    for at, (ours, theirs) in enumerate(pairs):
        are_twins = partners[ours] == partners[theirs] == 1
        is_meant = are_twins or (is_guarded(ours.stack) and is_guarded(theirs.stack))
        is_meant &= ours.operation == theirs.operation and at < len(pairs) - 1
        if ours != theirs and not is_meant:
            return at
    return len(pairs)


def refined(verdict: Verdict, evidence: Evidence) -> Verdict:
    """It points at the call that is extra or was skipped, and not at the innocent next one."""
    found = find(verdict, evidence)
    if found and (catcher := contrast.catcher(found)):
        return verdict._replace(where=users_frame(catcher[1].stack) or verdict.where)
    if not found or found.shared is None or found.way in (Way.SAME_LINE, Way.UNKNOWN):
        return verdict
    stray = {Way.MAKES_EXTRA: found.first, Way.WAS_SKIPPED: found.second}.get(found.way)
    if stray and len(verdict.culprits) == len(evidence.live):  # There was no majority to go by.
        verdict = verdict._replace(culprits=stray.ranks)
    where, theirs = (users_frame(each.site.stack) for each in (found.first, found.second))
    test = ways.turn(found)
    if where == theirs and test and not is_a_frameworks(test):
        where = test  # A line that both sides pass says nothing.
    return verdict._replace(where=where or verdict.where)
