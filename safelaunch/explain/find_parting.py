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
    PartedSide,
    Parting,
    PartingKind,
    Rank,
    Stack,
    Verdict,
    numbers,
)
from ..model.stacks import have_same_lines, innermost_user_frame, is_at_backward, is_framework_frame
from . import aborts, branch_blame, parting_kinds, side_values, sides
from .blocks import is_guarded
from .mismatch import call_of, path_of


def find(verdict: Verdict, evidence: Evidence) -> Parting | None:
    """Compare the culprits with the largest other side, or with the one that a new group lacks."""
    if verdict.detail is Detail.CALL_ABORTED:
        ours, theirs = aborts.sides_of(verdict, evidence)
        return parting_kinds.of(*_with_branches(ours, theirs, evidence))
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
    by_history = _from_histories(ours, theirs, pasts, evidence)
    return by_history or parting_kinds.of(*_with_branches(ours, theirs, evidence))


def _as_it_stands(ranks: list[Rank]) -> PartedSide:
    inspections = {r.number: r.details.inspection for r in ranks if r.details.inspection}
    # Only a few ranks are asked for their past calls, so one of those stands for the side.
    example = next((r for r in ranks if r.number in inspections and _has_history(r)), ranks[0])
    tables = [inspection.values_by_name for inspection in inspections.values()]
    common = set.intersection(*(set(table.items()) for table in tables)) if tables else set()
    return PartedSide(
        ranks=numbers(ranks),
        site=CallSite(call_of(example), example.details.issued_at or path_of(example)),
        inspection=example.details.inspection or Inspection(),
        stack=example.stack,
        inspected=tuple(sorted(inspections, key=lambda number: number != example.number)),
        values={name: text for name, text in tables[0].items() if (name, text) in common}
        if tables
        else {},
    )


def _has_history(rank: Rank) -> bool:
    return bool(rank.details.inspection and rank.details.inspection.history.calls)


def _with_branches(
    ours: PartedSide, theirs: PartedSide, evidence: Evidence
) -> tuple[PartedSide, PartedSide]:
    def marked(side: PartedSide, other: PartedSide) -> PartedSide:
        is_own = branch_blame.is_on_own_branch(
            side.site.stack, side.ranks[0], other.ranks[0], evidence
        )
        return side._replace(is_on_own_branch=is_own)

    return marked(ours, theirs), marked(theirs, ours)


def _from_histories(
    ours: PartedSide, theirs: PartedSide, pasts: Sequence[History], evidence: Evidence
) -> Parting | None:
    if not any(past.calls for past in pasts):
        return None
    a, b = _in_common(pasts, (ours, theirs))
    at = _first_difference(a, b)
    is_whole = all(past.is_whole for past in pasts)
    if at == len(a) == len(b) > 0 and have_same_lines(
        a[-1].stack, ours.site.stack, theirs.site.stack
    ):
        at -= 1  # The calls that are pending come from one line.
    elif not (a or b or is_whole):
        return None

    def went_on(branch: PartedSide, own: list[CallSite], others: list[CallSite]) -> PartedSide:
        site = next(iter(own[at:]), branch.site)
        return branch._replace(site=site, counts=(own.count(site) or 1, others.count(site)))

    ours, theirs = _with_branches(went_on(ours, a, b), went_on(theirs, b, a), evidence)
    return parting_kinds.of(ours, theirs, a[:at])._replace(is_whole=is_whole)


def _in_common(pasts: Sequence[History], branches: Sequence[PartedSide]) -> list[list[CallSite]]:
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


def _backward_of(*branches: PartedSide) -> Stack:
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
    """Add the parting, and point at the call that is extra or was skipped, not at the next one."""
    verdict = _blaming_the_odd_history(verdict, evidence)
    found = find(verdict, evidence)
    return branch_blame.refine(
        _pointing_at(found, verdict._replace(parting=found), evidence), evidence
    )


def _blaming_the_odd_history(verdict: Verdict, evidence: Evidence) -> Verdict:
    """Blame the side whose past calls agree with those of the fewest ranks.

    Ranks that make the same calls may wait at different ones, as when a broadcast has reached only
    some of them. Counted by where they wait, they would look like separate minorities.
    """
    groups = [side for side in sides.of(verdict, evidence) if any(map(_has_history, side))]
    if verdict.cause != "collective-mismatch" or len(groups) < 3:
        return verdict
    found = list(map(_as_it_stands, groups))

    def support(side: PartedSide) -> int:
        return sum(len(other.ranks) for other in found if _have_the_same_past(side, other))

    weakest, second, *_ = sorted(found, key=support)
    if support(weakest) == support(second) or set(weakest.ranks) <= set(verdict.culprits):
        return verdict
    ranks = tuple(groups[found.index(weakest)])
    where = innermost_user_frame(weakest.site.stack) or verdict.where
    return verdict._replace(culprits=weakest.ranks, subjects=ranks, where=where)


def _have_the_same_past(ours: PartedSide, theirs: PartedSide) -> bool:
    """Return whether one side's calls are the start of the other's."""
    a, b = _in_common((ours.inspection.history, theirs.inspection.history), (ours, theirs))
    return bool(a and b) and _first_difference(a, b) == min(len(a), len(b))


def _pointing_at(found: Parting | None, verdict: Verdict, evidence: Evidence) -> Verdict:
    if found and (catcher := side_values.catcher(found)):
        return verdict._replace(where=innermost_user_frame(catcher[1].stack) or verdict.where)
    if (
        not found
        or found.shared is None
        or found.way in (PartingKind.SAME_LINE, PartingKind.UNKNOWN)
    ):
        return verdict
    stray = {PartingKind.MAKES_EXTRA: found.first, PartingKind.WAS_SKIPPED: found.second}.get(
        found.way
    )
    if found.way is PartingKind.GOES_ON:
        stray = parting_kinds.breaks_its_pattern(found)
    if stray and len(verdict.culprits) == len(evidence.live):  # There was no majority to go by.
        verdict = verdict._replace(culprits=stray.ranks)
    where, theirs = (innermost_user_frame(each.site.stack) for each in (found.first, found.second))
    test = parting_kinds.rank_test(found)
    if where == theirs and test and not is_framework_frame(test):
        where = test  # A line that both sides pass says nothing.
    return verdict._replace(where=where or verdict.where)
