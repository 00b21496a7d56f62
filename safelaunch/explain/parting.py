"""Where two sides of a mismatch parted, from their past calls. It only shapes the report."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple

from ..model import (
    Block,
    CallSite,
    Evidence,
    Frame,
    History,
    Inspection,
    Rank,
    Stack,
    Verdict,
    numbers,
)
from . import mismatch, sides, stacks

# The frames inside a framework's loop over batches or tokens, which stand for a loop of the user's.
_FRAMEWORK_LOOPS = {
    r"/training_epoch_loop\.py:advance$": "batches",
    r"/evaluation_loop\.py:_evaluation_step$": "val_batches",
    r"/transformers/trainer\.py:(training|prediction)_step$": "",
    r"/transformers/generation/utils\.py:(_sample|_beam_search|_assisted_decoding)$": "",
}
Loop = tuple[str, int]  # its file and line


class Way(Enum):
    """How the first side differs from the second."""

    GOES_ON = auto()  # in a loop that the other has left
    MAKES_EXTRA = auto()  # a call that the other has never made
    WAS_SKIPPED = auto()  # The other has left out a call that both made before.
    SAME_LINE = auto()
    UNKNOWN = auto()


class Branch(NamedTuple):
    """One side, from the parting on."""

    ranks: tuple[int, ...]
    site: CallSite  # its next call
    inspection: Inspection = Inspection()
    counts: tuple[int, int] = (0, 0)  # of calls from that site: its own, and the other side's


class Parting(NamedTuple):
    way: Way
    first: Branch
    second: Branch
    shared: CallSite | None = None  # the last call that both made
    is_recorded: bool = False  # If not, it rests on where the ranks stand.
    is_whole: bool = True  # The counts go back to the start of the job.
    loop: tuple[Block, ...] = ()  # that the second has left, with the ways out of it


def find(verdict: Verdict, evidence: Evidence) -> Parting | None:
    """Between the culprits and the largest other side, or that which a new group lacks."""
    found = [side for side in sides.of(verdict, evidence) if side[0].condition.inside]
    if verdict.cause != "collective-mismatch" or len(found) < 2:
        return None
    members = sides.awaited_members(evidence)
    pair = found[0], max(found[1:], key=lambda side: (side[0].number in members, len(side)))
    ours, theirs = (_as_it_stands(side) for side in pair)
    if any(side[0].condition.inside == "new_group" for side in pair):
        pasts = ours.inspection.groups_made, theirs.inspection.groups_made
    else:
        pasts = ours.inspection.history, theirs.inspection.history
    return _from_histories(ours, theirs, *pasts) or _with_its_way(ours, theirs, None)


def _as_it_stands(side: list[Rank]) -> Branch:
    condition = side[0].condition
    site = CallSite(mismatch.call_of(side[0]), condition.issued_at or mismatch.path_of(side[0]))
    return Branch(numbers(side), site, condition.inspection or Inspection())


def _from_histories(ours: Branch, theirs: Branch, *pasts: History) -> Parting | None:
    if not any(past.calls for past in pasts):
        return None
    a, b = _in_common(pasts, (ours, theirs))
    at = _first_difference(a, b)
    if at == len(a) == len(b) and a and _place(a[-1]) == _place(ours.site) == _place(theirs.site):
        at -= 1  # The calls that are pending come from one line.
    elif not a and not b and not all(past.is_whole for past in pasts):
        return None
    counts = Counter(a), Counter(b)

    def went_on(branch: Branch, own: int) -> Branch:
        site = next(iter((a, b)[own][at:]), branch.site)
        return branch._replace(site=site, counts=(counts[own][site] or 1, counts[1 - own][site]))

    parting = _with_its_way(went_on(ours, 0), went_on(theirs, 1), a[:at])
    return parting._replace(is_whole=all(past.is_whole for past in pasts))


def _in_common(pasts: Sequence[History], branches: Sequence[Branch]) -> list[list[CallSite]]:
    """Each one's calls on the groups that both use, from where both records begin."""
    firsts = [{group: number for group, number, _ in reversed(past.calls)} for past in pasts]
    starts = {g: max(firsts[0][g], firsts[1][g]) for g in firsts[0].keys() & firsts[1].keys()}
    found = []
    for past, branch in zip(pasts, branches):
        # On a GPU, the backward pass runs in a thread that has no frames.
        sites = [site._replace(stack=site.stack or _backward_of(*branches)) for site in past.sites]
        rows = [row for row in past.calls if row[1] >= starts.get(row[0], row[1] + 1)]
        if past.calls and past.calls[-1] not in rows[-1:] and branch.site.operation != "new_group":
            rows += past.calls[-1:]
        found.append([sites[site] for _, _, site in rows if 0 <= site < len(sites)])
    return found


def _backward_of(*branches: Branch) -> Stack:
    lines = (stacks.users_frame(branch.site.stack) for branch in branches)
    found = (b.site.stack for b, line in zip(branches, lines) if line and "backward" in line.text)
    return next(found, ())


def _first_difference(a: list[CallSite], b: list[CallSite]) -> int:
    """Ranks may make one call from two lines on purpose, as with `if rank == 0` and `else`."""
    pairs = list(zip(a, b))
    partners: dict[CallSite, set[CallSite]] = defaultdict(set)
    for ours, theirs in set(pairs):
        partners[ours].add(theirs)
        partners[theirs].add(ours)
    for at, (ours, theirs) in enumerate(pairs):
        if ours == theirs:
            continue
        are_twins = partners[ours] == {theirs} and partners[theirs] == {ours}
        is_meant = are_twins or (is_guarded(ours.stack) and is_guarded(theirs.stack))
        if not is_meant or ours.operation != theirs.operation or at == len(pairs) - 1:
            return at
    return len(pairs)


def _with_its_way(ours: Branch, theirs: Branch, shared: list[CallSite] | None) -> Parting:
    last = shared[-1] if shared else None
    parting = Parting(Way.UNKNOWN, ours, theirs, last, is_recorded=shared is not None)
    if ours.site.stack and _place(ours.site) == _place(theirs.site):
        return parting._replace(way=Way.SAME_LINE)
    orders = [parting, parting._replace(first=theirs, second=ours)]
    for each in orders:
        if not (each := each._replace(loop=_loop_left(each, shared or []))).loop:
            continue
        # It may have left the loop too, and have come round to it again.
        other = each._replace(first=each.second, second=each.first, loop=())
        is_next_round, is_known = _is_in_a_later_round(each), other.first.site in (shared or [])
        if is_next_round is None and not is_known:
            is_tested = turn(other) and each.first.site in (shared or [])
            is_next_round = bool(is_tested) or is_guarded(other.first.site.stack)
        if is_next_round:
            return other._replace(way=Way.WAS_SKIPPED if is_known else Way.MAKES_EXTRA)
        return each._replace(way=Way.GOES_ON)
    usual = {after for before, after in zip(shared or [], (shared or [])[1:]) if before == last}

    def is_new(branch: Branch) -> bool:
        return branch.site not in shared if shared is not None else is_guarded(branch.site.stack)

    # Of two calls that are both new, the one behind a test is the extra one.
    for each in sorted(orders, key=lambda p: (not is_guarded(p.first.site.stack), not turn(p))):
        # A line of the user's that no test leads to is one that all must reach.
        may_be_tested = _is_a_librarys(each.first.site) and not is_new(each.second)
        if is_new(each.first) and (
            may_be_tested or is_guarded(each.first.site.stack) or turn(each)
        ):
            return each._replace(way=Way.MAKES_EXTRA)
    for each in orders:
        # The other side has passed that line, and the library made no call for it there.
        is_passed = _comes_before(each.first.site, each.second.site)
        if is_passed and is_new(each.first) and _is_a_librarys(each.first.site):
            return each._replace(way=Way.MAKES_EXTRA)
    for each in orders:
        if each.first.site in usual and each.second.site not in usual:
            return each._replace(way=Way.WAS_SKIPPED)
    tested = [each for each in orders if turn(each)]
    return tested[0] if len(tested) == 1 else parting


def _loop_left(parting: Parting, shared: list[CallSite]) -> tuple[Block, ...]:
    """The innermost that the first side goes round again, and that the second is no longer in."""
    ours, theirs = _loops(parting.first.site.stack), _loops(parting.second.site.stack)
    was_in = _loops(parting.shared.stack) if parting.shared else {}
    left = [loop for loop in ours if loop not in theirs]
    if parting.first.site in shared:
        left = [loop for loop in left if loop in was_in]
    elif turn(parting) or is_guarded(parting.first.site.stack):
        return ()  # The second may never have entered it.
    elif parting.second.site in shared or set(theirs) - set(ours):
        return ()
    elif _comes_before(parting.second.site, parting.first.site):
        return ()  # The second has yet to reach it.
    breaks = (block for loop in left[:-1] for block in ours[loop] if block.kind == "break")
    return (*ours[left[-1]], *breaks) if left else ()


def _comes_before(ours: CallSite, theirs: CallSite) -> bool:
    """In the function of the user's where their paths fork, and in no loop that could turn that."""
    for a, b in zip(reversed(ours.stack), reversed(theirs.stack)):
        if any(block.kind == "loop" for block in a.blocks):
            break
        if a[:3] != b[:3]:
            is_one_function = (a.file, a.function) == (b.file, b.function)
            return is_one_function and stacks.is_users(a) and a.line < b.line
    return False


def _loops(stack: Stack) -> dict[Loop, tuple[Block, ...]]:
    """Outermost first. Each comes with the blocks between it and the call."""
    found: dict[Loop, tuple[Block, ...]] = {}
    for frame in reversed(stack):
        where = f"{frame.file}:{frame.function}"
        names = [name for pattern, name in _FRAMEWORK_LOOPS.items() if re.search(pattern, where)]
        for block in [Block("loop", 0, tuple(names), True)] if names else frame.blocks:
            if block.kind == "loop":
                found[frame.file, block.line] = (block,)
            elif found:
                found[list(found)[-1]] += (block,)
    return found


def turn(parting: Parting) -> tuple[str, Block] | None:
    """The innermost test on the way to the first side's call that is not on the second's."""
    ours, theirs = (
        [(f.file, b) for f in branch.site.stack for b in f.blocks[::-1]]
        for branch in (parting.first, parting.second)
    )
    tests = (each for each in ours if each[1].kind in ("if", "return", "continue"))
    return next((each for each in tests if each not in theirs), None)


def is_guarded(stack: Stack) -> bool:
    return any("guarded" in f.marks or f.file.endswith("/rank_zero.py") for f in stack)


def ways_out(parting: Parting) -> Iterator[tuple[str, Frame]]:
    """The statements by which a rank may have left the loop, or passed over the call."""
    for frame in reversed(parting.first.site.stack):
        for block in (each for each in frame.blocks if each in parting.loop):
            yield block.kind, Frame(frame.file, block.line, frame.function)


def refined(verdict: Verdict, evidence: Evidence) -> Verdict:
    """It points at the call that is extra or was skipped, and not at the innocent next one."""
    found = find(verdict, evidence)
    if not found or not found.is_recorded or found.way in (Way.SAME_LINE, Way.UNKNOWN):
        return verdict
    stray = {Way.MAKES_EXTRA: found.first, Way.WAS_SKIPPED: found.second}.get(found.way)
    if stray and len(verdict.culprits) == len(evidence.live):  # There was no majority to go by.
        verdict = verdict._replace(culprits=stray.ranks)
    return verdict._replace(where=stacks.users_frame(found.first.site.stack) or verdict.where)


def is_in_a_loop(stack: Stack) -> bool:
    return bool(_loops(stack))


def is_over_batches(stack: Stack, loop: Sequence[Block] = ()) -> bool:
    """That loop, or else any on the stack: by its first line, or since it runs a model."""
    blocks = loop[:1] or [each[0] for each in _loops(stack).values()]
    runs_a_model = any(re.search("/torch/(nn|autograd)/", frame.file) for frame in stack)
    return runs_a_model or any(block.is_over_data for block in blocks)


def _is_a_librarys(site: CallSite) -> bool:
    callers = [frame for frame in site.stack if "c10d" not in frame.file]
    return not callers or not stacks.is_users(callers[0])


def _place(site: CallSite) -> list[object]:
    return [frame[:2] for frame in site.stack if "/torch/distributed/" not in frame.file]


def _counters(parting: Parting) -> list[list[tuple[int, int]]]:
    """Both sides' values: for the loops around the one that was left, and for that one."""
    first, second = (
        {v.name: int(v.text) for v in reversed(branch.inspection.values) if v.text.isdecimal()}
        for branch in (parting.first, parting.second)
    )
    loops = [blocks[0] for blocks in _loops(parting.first.site.stack).values()]
    outer = [name for loop in loops[: loops.index(parting.loop[0])] for name in loop.names]
    names = dict.fromkeys([*outer, "epoch"]), parting.loop[0].names
    return [[(first[n], second[n]) for n in each if n in first and n in second] for each in names]


def _is_in_a_later_round(parting: Parting) -> bool | None:
    theirs = parting.second.site.stack
    is_in_fit = any(frame.file.endswith(("/fit_loop.py", "/trainer.py")) for frame in theirs)
    if not is_in_fit and not _loops(theirs).keys() & _loops(parting.first.site.stack).keys():
        return False  # They share no loop that could come round.
    outer = _counters(parting)[0]
    return next((a > b for a, b in outer if a != b), False if outer else None)


def has_run_as_far(parting: Parting) -> bool | None:
    """Whether the side that left a loop had got as far in it as the other is. None if unknown."""
    outer, inner = _counters(parting)
    if not inner or any(ours != theirs for ours, theirs in outer):
        return None
    # A framework counts the batches that are done, and a loop's variable names the last begun.
    is_a_frameworks = not parting.loop[0].line
    return inner[0][1] - is_a_frameworks >= inner[0][0]
