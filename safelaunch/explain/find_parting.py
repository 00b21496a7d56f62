"""Find where two groups of ranks stopped making the same collectives. This affects only reports.

A side is a group of ranks that wait at the same place. A parting is the point at which the call
histories of two sides, taken from the Flight Recorder, first differ. For example:

    rank 0:     all_reduce (line 20), all_reduce (line 20), broadcast (line 31)
    ranks 1-3:  all_reduce (line 20), all_reduce (line 20), all_reduce (line 20)

Here the first two calls are shared, and each side's third call is its "site". The ranks may be
waiting far beyond that point by now. parting_kinds.py then classifies the parting, for instance as
an extra call on rank 0. verdicts.py calls `refined`.

An inspection is the detailed reading of a rank (its variables, threads and past calls) that is made
only for a report.
"""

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
from .mismatch import call_of, stable_stack


def find(verdict: Verdict, evidence: Evidence) -> Parting | None:
    """Return the parting of a collective mismatch, or None if there are no two sides to compare.

    The culprits are compared with the largest other side. If a group is being created, a side that
    belongs to that group is preferred.
    """
    if verdict.detail is Detail.CALL_ABORTED:
        ours, theirs = aborts.sides_of(verdict, evidence)
        return parting_kinds.classify(*_with_branches(ours, theirs, evidence))
    in_calls = [side for side in sides.idle_sides(verdict, evidence) if side[0].inside]
    if verdict.cause != "collective-mismatch" or len(in_calls) < 2:
        return None
    members = sides.members_of_new_groups(evidence)
    pair = in_calls[0], max(in_calls[1:], key=lambda side: (side[0].number in members, len(side)))
    ours, theirs = map(_describe_side, pair)
    if any(side[0].inside == "new_group" for side in pair):
        histories = ours.inspection.groups_made, theirs.inspection.groups_made
    else:
        histories = ours.inspection.history, theirs.inspection.history
    by_history = _from_histories(ours, theirs, histories, evidence)
    return by_history or parting_kinds.classify(*_with_branches(ours, theirs, evidence))


def _describe_side(ranks: list[Rank]) -> PartedSide:
    """Return a side whose site is the call that these ranks are waiting in now."""
    inspections = {r.number: r.details.inspection for r in ranks if r.details.inspection}
    # Only a few ranks are asked for their past calls, so let one of those represent the side.
    example = next((r for r in ranks if r.number in inspections and _has_history(r)), ranks[0])
    return PartedSide(
        ranks=numbers(ranks),
        site=CallSite(call_of(example), example.details.issued_at or stable_stack(example)),
        inspection=example.details.inspection or Inspection(),
        stack=example.stack,
        inspected=tuple(sorted(inspections, key=lambda number: number != example.number)),
        values=_common_values([inspection.values_by_name for inspection in inspections.values()]),
    )


def _common_values(tables: list[dict[str, str]]) -> dict[str, str]:
    """Return the variables that have the same value in every one of the ranks' tables."""
    if not tables:
        return {}
    return {
        name: text
        for name, text in tables[0].items()
        if all(table.get(name) == text for table in tables)
    }


def _has_history(rank: Rank) -> bool:
    """Return whether the rank's past calls have been read."""
    return bool(rank.details.inspection and rank.details.inspection.history.calls)


def _with_branches(
    ours: PartedSide, theirs: PartedSide, evidence: Evidence
) -> tuple[PartedSide, PartedSide]:
    """Mark each side with whether its call is in a branch that the other side skipped."""

    def marked(side: PartedSide, other: PartedSide) -> PartedSide:
        is_own = branch_blame.is_on_own_branch(
            side.site.stack, side.ranks[0], other.ranks[0], evidence
        )
        return side._replace(is_on_own_branch=is_own)

    return marked(ours, theirs), marked(theirs, ours)


def _from_histories(
    ours: PartedSide, theirs: PartedSide, histories: Sequence[History], evidence: Evidence
) -> Parting | None:
    """Return the parting that the two sides' past calls show, or None if too few are known."""
    if not any(history.calls for history in histories):
        return None
    our_calls, their_calls = _comparable_calls(histories, (ours, theirs))
    parted_at = _first_difference(our_calls, their_calls)
    is_whole = all(history.is_whole for history in histories)
    all_agree = bool(our_calls) and parted_at == len(our_calls) == len(their_calls)
    if all_agree and have_same_lines(our_calls[-1].stack, ours.site.stack, theirs.site.stack):
        parted_at -= 1  # Both pending calls come from one line, so that call is the parting.
    elif not (our_calls or their_calls or is_whole):
        return None

    def at_the_parting(side: PartedSide, own: list[CallSite], others: list[CallSite]) -> PartedSide:
        """Return the side with its first call after the parting as its site."""
        site = own[parted_at] if parted_at < len(own) else side.site
        return side._replace(site=site, counts=(own.count(site) or 1, others.count(site)))

    ours = at_the_parting(ours, our_calls, their_calls)
    theirs = at_the_parting(theirs, their_calls, our_calls)
    ours, theirs = _with_branches(ours, theirs, evidence)
    shared = our_calls[:parted_at]
    return parting_kinds.classify(ours, theirs, shared)._replace(is_whole=is_whole)


def _comparable_calls(
    histories: Sequence[History], pair: Sequence[PartedSide]
) -> list[list[CallSite]]:
    """Return each of two sides' past calls, trimmed so that the lists can be compared in order.

    The Flight Recorder keeps only the latest calls, so two histories may begin at different points.
    Keep the calls on groups that both sides use, from the first sequence number that both still
    have. A side's last call is kept on any group, unless the side is in new_group().
    """
    our_starts, their_starts = map(_first_sequence_numbers, histories)
    starts = {
        group: max(our_starts[group], their_starts[group])
        for group in our_starts.keys() & their_starts.keys()
    }
    # Use one object for each site, since a line's text may have been read for only one side.
    canonical = {_site_key(site): site for history in histories for site in history.sites}
    # On a GPU, the backward pass runs in a thread that has no frames, so its calls have no stack.
    backward_stack = _backward_stack(pair)
    found = []
    for history, side in zip(histories, pair):
        sites = [canonical[_site_key(site)] for site in history.sites]
        sites = [site._replace(stack=site.stack or backward_stack) for site in sites]
        rows = [
            (group, sequence, index)
            for group, sequence, index in history.calls
            if group in starts and sequence >= starts[group]
        ]
        lacks_last_call = history.calls and (not rows or rows[-1] != history.calls[-1])
        if lacks_last_call and side.site.operation != "new_group":
            rows.append(history.calls[-1])
        found.append([sites[index] for _, _, index in rows if 0 <= index < len(sites)])
    return found


def _first_sequence_numbers(history: History) -> dict[str, int]:
    """Return the sequence number of the oldest call in a history, for each group."""
    return {group: sequence for group, sequence, _ in reversed(history.calls)}


def _site_key(site: CallSite) -> object:
    """Return a key that is equal for the same operation reached through the same lines."""
    return site.operation, *((frame.file, frame.line) for frame in site.stack)


def _backward_stack(pair: Sequence[PartedSide]) -> Stack:
    """Return the stack of a side whose call is at the script's backward() line, if one is."""
    return next(filter(is_at_backward, (side.site.stack for side in pair)), ())


def _first_difference(our_calls: list[CallSite], their_calls: list[CallSite]) -> int:
    """Return the index of the first calls that differ by mistake, or else the shorter length.

    Ranks may make the same operation from two lines on purpose, as with a broadcast under `if rank
    == 0` and another under `else`. We assume so if the two lines only ever pair with each other, or
    if both are under a rank test. The last pair of calls is never excused in this way.
    """
    pairs = list(zip(our_calls, their_calls))
    pairings = Counter(site for pair in set(pairs) for site in pair)
    for index, (ours, theirs) in enumerate(pairs):
        always_paired = pairings[ours] == 1 and pairings[theirs] == 1
        looks_intended = always_paired or (is_guarded(ours.stack) and is_guarded(theirs.stack))
        is_last = index == len(pairs) - 1
        is_intended = looks_intended and ours.operation == theirs.operation and not is_last
        if ours != theirs and not is_intended:
            return index
    return len(pairs)


def refined(verdict: Verdict, evidence: Evidence) -> Verdict:
    """Return the verdict with its parting and branches, and the culprits and line that they show.

    The line becomes that of the extra or skipped call, rather than the later one where ranks wait.
    """
    verdict = _blaming_the_odd_history(verdict, evidence)
    verdict = verdict._replace(parting=find(verdict, evidence))
    verdict = _pointing_at_the_parting(verdict, evidence)
    return branch_blame.refine(verdict, evidence)


def _blaming_the_odd_history(verdict: Verdict, evidence: Evidence) -> Verdict:
    """Blame the side whose past calls agree with those of the fewest ranks.

    Ranks that make the same calls may wait at different ones, as when a broadcast has reached only
    some of them. Counted by where they wait, they would look like separate minorities.
    """
    groups = [side for side in sides.idle_sides(verdict, evidence) if any(map(_has_history, side))]
    if verdict.cause != "collective-mismatch" or len(groups) < 3:
        return verdict
    found = list(map(_describe_side, groups))

    def support(side: PartedSide) -> int:
        return sum(len(other.ranks) for other in found if _have_the_same_past(side, other))

    weakest, second, *_ = sorted(found, key=support)
    if support(weakest) == support(second) or set(weakest.ranks) <= set(verdict.culprits):
        return verdict
    ranks = tuple(groups[found.index(weakest)])
    where = innermost_user_frame(weakest.site.stack) or verdict.where
    return verdict._replace(culprits=weakest.ranks, subjects=ranks, where=where)


def _have_the_same_past(ours: PartedSide, theirs: PartedSide) -> bool:
    """Return whether one side's past calls are a prefix of the other's."""
    histories = ours.inspection.history, theirs.inspection.history
    our_calls, their_calls = _comparable_calls(histories, (ours, theirs))
    if not our_calls or not their_calls:
        return False
    return _first_difference(our_calls, their_calls) == min(len(our_calls), len(their_calls))


def _pointing_at_the_parting(verdict: Verdict, evidence: Evidence) -> Verdict:
    """Return the verdict with the line, and perhaps the culprits, that its parting shows."""
    parting = verdict.parting
    if not parting:
        return verdict
    if caught := side_values.caught_on_one_side(parting):
        _, error = caught
        return verdict._replace(where=innermost_user_frame(error.stack) or verdict.where)
    if parting.shared is None or parting.way in (PartingKind.SAME_LINE, PartingKind.UNKNOWN):
        return verdict
    at_fault = _side_at_fault(parting)
    # If every rank was blamed because there was no majority, the parting breaks the tie.
    if at_fault and len(verdict.culprits) == len(evidence.live):
        verdict = verdict._replace(culprits=at_fault.ranks)
    where = innermost_user_frame(parting.first.site.stack)
    theirs = innermost_user_frame(parting.second.site.stack)
    test = parting_kinds.rank_test(parting)
    if where == theirs and test and not is_framework_frame(test):
        where = test  # A line that both sides pass through would not show how they differ.
    return verdict._replace(where=where or verdict.where)


def _side_at_fault(parting: Parting) -> PartedSide | None:
    """Return the side that departed from the usual calls, if the kind of parting shows which."""
    if parting.way is PartingKind.MAKES_EXTRA:
        # A call that only one side makes may just as well have been skipped by the other. Only a
        # test of the rank, or a branch that this side alone ran, shows that it is an extra one.
        return parting.first if parting_kinds.is_on_own_path(parting) else None
    if parting.way is PartingKind.WAS_SKIPPED:
        return parting.second
    if parting.way is PartingKind.GOES_ON:
        return parting_kinds.breaks_its_pattern(parting)
    return None
