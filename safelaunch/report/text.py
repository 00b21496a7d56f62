"""The report as it is read: like ranks folded, the user's line first."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from ..base import words
from ..base.console import safe, safe_lines
from ..base.iterables import grouped
from ..base.words import count, duration, shorten, some
from ..explain import failures
from ..explain.mismatch import call_of
from ..explain.stalls import callback_of, helpers_of, relevant_helpers
from ..model import (
    Condition,
    Evidence,
    Gpu,
    Helper,
    JobWarning,
    Pace,
    Phase,
    Rank,
    Stack,
    Verdict,
    cached_by_condition,
)
from ..model.stacks import (
    innermost_user_frame,
    is_user_frame,
    name_of,
    place_of,
    user_frame_as_stack,
)
from ..model.states import DEBUGGER, GONE, IDLE, LOST, SPINNING, STOPPED, UNKNOWN, WAITING, WORKING
from ..model.torch_calls import distributed_call
from . import differences, pace_text, wait_text
from .advice import AdviceLine
from .summary import describe_gpu_fault, how_it_ended

_SCREEN_HEIGHT = 30
_MOST_LINES = 18  # for the ranks' rows
_MOST_CALLERS = 5
_WIDTH = 100
_MOST_MESSAGE = 10
_LONGEST_REPEATED = 60  # characters of an error
_IN_COLOUR = "\x1b[1;31m{}: \x1b[0m\x1b[1m{}\x1b[0m"  # red, and then bold
_FAILING = "failing"
_WARNINGS = {"stall": "warning: possible stall", "refused": "warning"}
_DOING = {SPINNING: "busy", DEBUGGER: "in a debugger, or at a prompt", LOST: "not heard from"}
_GPU = {Gpu.WORKS: "its GPU works", Gpu.SPINS: "its GPU is held by a kernel that shows no work"}


class Report(NamedTuple):
    """A verdict with its words."""

    verdict: Verdict
    evidence: Evidence
    summary: str
    advice: tuple[AdviceLine, ...] = ()
    is_warning: bool = False
    about: Mapping[str, Any] = {}  # which run it is of, by the keys of report.json
    pace: Pace = Pace()
    warnings: tuple[JobWarning, ...] = ()


def _label(account: Report) -> str:
    verdict = account.verdict
    kind = "deadlock" if verdict.proven else verdict.outcome.replace("stalled", "stall")
    if account.is_warning:
        kind = (
            "warning: likely deadlock"
            if verdict.is_a_cycle
            else _WARNINGS.get(kind, f"warning: {kind}")
        )
    return f"{kind} [{verdict.cause}]" if verdict.cause else kind


def headline(account: Report) -> str:
    return f"{_label(account)}: {account.summary}"


def screen(account: Report, foot: str = "", colour: bool = False) -> str:
    head = (_IN_COLOUR if colour else "{}: {}").format(_label(account), safe(account.summary))
    message = _message(account)
    below = [differences.only_some_ran(account.verdict), _explanation(account), foot.splitlines()]
    room = _SCREEN_HEIGHT - 3 - sum(len(part) + 1 for part in (message, *below) if part)
    parts = [message, _scene(account, min(room, _MOST_LINES)), *below]
    lines = [safe(line) for part in parts if part for line in ("", *part)]
    return "\n".join([f"safelaunch: {head}", *lines, ""])


def _scene(account: Report, most_lines: int) -> list[str]:
    """A job is refused for one line of its script, whatever its ranks are doing by then."""
    verdict = account.verdict
    evidence = account.evidence
    if verdict.outcome == "refused" and verdict.where:
        return [line[2:] for line in _place((verdict.where,))]

    def is_cut_off(rank: Rank) -> bool:
        """It has only lost its connection to a crashed rank, and has nothing to add."""
        is_a_peer = verdict.cause == "rank-crashed" and rank.number not in verdict.culprits
        return is_a_peer and failures.has_lost_its_peer(rank.error)

    parts = grouped(evidence.ranks, is_cut_off)
    lines = ranks(evidence._replace(ranks=tuple(parts[False])), verdict, most_lines - 1)
    if cut_off := parts[True]:
        lines.append(
            f"  {_who_and_where(cut_off):20} only lost "
            f"{'their' if cut_off[1:] else 'its'} connection"
        )
    return lines


def _message(account: Report) -> list[str]:
    """The error of the rank that is blamed, where the headline has had to cut it."""
    verdict = account.verdict
    has_raised = verdict.cause in ("rank-crashed", "stuck-exiting")
    if not has_raised or not (error := verdict.subjects[0].error):
        return []
    text = safe_lines(error.text.expandtabs(2)).strip()
    if error.worker:  # Its traceback is of no use here, and the real message follows that.
        text = re.split(r"(?m)^  .*\n(?=\S)", text)[-1]
    if text in account.summary:
        return []
    lines = [
        part
        for line in text.split("\n")
        for part in textwrap.wrap(line, _WIDTH - 2, break_on_hyphens=False)
    ]
    if len(lines) > _MOST_MESSAGE:
        lines[_MOST_MESSAGE - 2 : -1] = ["..."]
    return [f"  {line}" for line in lines]


def _explanation(account: Report) -> list[str]:
    parted = differences.parted(account.verdict)
    parted += differences.still_in(account.verdict, account.evidence)
    items = [AdviceLine("" if at else "parted", line) for at, line in enumerate(parted)]
    subjects = account.verdict.subjects[:1]
    items += [AdviceLine("seen", f"{each}.") for rank in subjects for each in rank.failure.seen]
    items += account.advice
    if account.verdict.cause in (None, "no-progress"):  # Beside a fault, the pace only distracts.
        items.append(AdviceLine("pace", pace_text.holder(account.pace)))
    return _labelled(items)


def warning_lines(warning: JobWarning) -> list[str]:
    items = [AdviceLine("seen", warning.seen), AdviceLine("fix", warning.fix)]
    return [f"warning [{warning.cause}]: {warning.summary}", *_labelled(items)]


def _labelled(items: Sequence[AdviceLine]) -> list[str]:
    """Return paragraphs that are wrapped, each after its label."""
    wrapper = textwrap.TextWrapper(
        _WIDTH, subsequent_indent=" " * 10, break_on_hyphens=False, break_long_words=False
    )
    lines = []
    for label, text, to_copy in items:
        wrapper.initial_indent = f"  {label and label + ':':8}"
        # No line may end between "rank" and its number.
        wrapped = wrapper.wrap(re.sub(r"(?<=rank) (?=[0-9])|(?<=ranks) (?=[0-9])", "\0", text))
        lines += [line.replace("\0", " ") for line in wrapped]
        lines += [" " * 12 + line for line in to_copy]
    return lines


def fold(every: Sequence[Rank], key: Callable[[Rank], Hashable]) -> list[list[Rank]]:
    """`key` is worked out once for each condition. Ranks in different calls stay apart."""
    key = cached_by_condition(key)

    def with_its_call(rank: Rank) -> object:
        call = rank.oldest_call
        return key(rank), call and (call.label, call.size, call.is_message or call.sequence)

    return list(grouped(every, with_its_call).values())


def ranks(evidence: Evidence, verdict: Verdict, most_lines: int = _MOST_LINES) -> list[str]:
    """Return the rows that say what each group of ranks does, the culprits first."""
    culprits = set(verdict.culprits)
    is_blamed = grouped(evidence.ranks, lambda rank: rank.number in culprits)
    folds = [
        *fold(is_blamed[True], look),
        *sorted(fold(is_blamed[False], look), key=len, reverse=True),
    ]
    lines: list[str] = []
    for at, group in enumerate(folds):
        shown = next((rank for rank in group if rank.details.inspection), group[0])
        header = _header(evidence, group)
        if at == 0 and verdict.cause == "rank-crashed" and (error := group[0].error):
            is_long = len(error.text) > _LONGEST_REPEATED  # The headline has it already.
            if is_long and error.type not in ("", "SystemExit"):
                header = f"  {_who_and_where(group):20} raised {error.type}{_step(group)}"
        entry = [header, *_places(shown, differences.values_of(group, verdict))]
        if lines and len(lines) + len(entry) > most_lines:
            return [*lines, f"  and {count(sum(map(len, folds[at:])), 'other rank')}"]
        lines += entry
    return lines


def look(rank: Rank) -> Hashable:
    """Only a few are inspected, and those are still like the rest."""
    places = "".join(_places(rank.with_details(inspection=None, issued_at=())))
    retried = rank.details.inspection and rank.details.inspection.retried
    return doing(rank), retried and retried.label, re.sub("pid [0-9]+", "", places)


def _who_and_where(group: Sequence[Rank]) -> str:
    return f"{words.ranks(r.number for r in group)} ({some(r.host for r in group)})"


def _header(evidence: Evidence, group: Sequence[Rank]) -> str:
    age = evidence.age(max(rank.last_working_at for rank in group))
    is_timed = state_of(group[0]) not in (GONE, LOST, WORKING, _FAILING) and age >= 1
    how_long = f", for {duration(age)}" if is_timed else ""
    return f"  {_who_and_where(group):20} {doing(group[0], len(group) > 1)}{how_long}{_step(group)}"


def _step(group: Sequence[Rank]) -> str:
    """Return how many optimizer steps the ranks have made, if every one of them has made any."""
    steps = [rank.step for rank in group if rank.step]
    if len(steps) < len(group):
        return ""
    least, most = min(steps), max(steps)
    span = count(least, "optimizer step") if least == most else f"{least}-{most} optimizer steps"
    return f" (after {span})"


def state_of(rank: Rank) -> str:
    """A rank that has raised is busy only with dying."""
    is_busy = rank.state in (WORKING, SPINNING, UNKNOWN)
    return _FAILING if is_busy and rank.error else rank.state


def doing(rank: Rank, are_several: bool = False) -> str:
    if state_of(rank) in (GONE, _FAILING):
        return shorten(how_it_ended(rank, are_several), 120)
    if rank.state == WAITING:
        call = rank.oldest_call
        number = f" #{call.sequence}" if call and not call.is_message else ""
        return f"{'wait' if are_several else 'waits'} in {call_of(rank)}{number}"
    if rank.state == STOPPED and rank.condition.uninterruptible:
        return "in uninterruptible sleep"
    if rank.details.main_is_idle and rank.condition.helped:
        return "main thread idle, while other threads or processes work"
    if rank.state == IDLE and not rank.condition.fresh and rank.stack:
        return "idle, holding the GIL"
    return _DOING.get(rank.state, rank.state)


def _places(rank: Rank, values: Sequence[str] = ()) -> list[str]:
    condition = rank.condition
    error = rank.error
    lines = []
    is_over = state_of(rank) in (GONE, _FAILING)
    if error and not is_over:
        lines.append(f"    {shorten(how_it_ended(rank), 120)}")
    if error:
        lines += _callers(error.stack) if is_over else []
        lines += _place(error.stack, "" if is_over else "at ")
        lines += _place(error.worker, "its worker: ")
    if is_over:
        was_killed = (rank.code or 0) < 0 and condition.phase is not Phase.EXITING
        lines = lines or _place(condition.left_from, "last seen at " if was_killed else "")
    if fault := condition.failure.gpu_fault:
        lines.append(f"    its GPU {fault.gpu} {describe_gpu_fault(fault)}")
    if is_over:
        return lines
    if condition.phase is Phase.LEFT_GROUP and not error:
        lines += _place(condition.left_from, "has left its group at ")
    lines += [] if error else _callers(rank.stack)
    lines += _place(rank.stack, "now at " if error else "")
    if phase := differences.phase_of(rank.stack):
        lines.append(f"      {phase}")
    lines += [shorten(f"      {each}", 140) for each in values]
    if rank.state != WAITING and rank.stack[:1] != user_frame_as_stack(rank.stack):
        lines.append(f"      inside {name_of(rank.stack[0])}")
    if innermost_user_frame(condition.details.issued_at) != innermost_user_frame(rank.stack):
        lines += _place(condition.details.issued_at, "issued at ")
    lines += _place(condition.details.worker, "its worker: ")
    lines += [] if error else _caught(condition)
    lines += _place(callback_of(rank), "its callback: ")
    lines += [f"    {wait}" for wait in wait_text.of(condition)]
    for helper in list({each.stack: each for each in relevant_helpers(rank)}.values())[:2]:
        call = distributed_call(helper.stack) or "a collective"
        lines += [
            f"    {_who(helper)} {f'waits in {call}' if helper.communicates else 'is at'}",
            *_place(helper.stack, "  "),
        ]
    # A GPU that spins is no news beside a rank whose call is on record.
    is_plain = condition.gpu is Gpu.SPINS and rank.record.is_whole and rank.state == WAITING
    if condition.gpu in _GPU and not is_plain:
        lines.append(f"    {_GPU[condition.gpu]}")
    return lines


def _caught(condition: Condition) -> list[str]:
    """Return the exception that a rank keeps catching, or whose handler it is in."""
    retried = condition.details.inspection and condition.details.inspection.retried
    handling = condition.details.handling
    # A library may wait inside a handler of its own, which says nothing of the job.
    if not retried and not (handling and handling.stack and is_user_frame(handling.stack[-1])):
        return []
    error = retried or handling
    assert error
    text = safe_lines(error.text).partition("\n")[0]
    line = f"    {'keeps catching' if retried else 'is handling'} {error.type}: {text}"
    return [shorten(line.removesuffix(": "), 140), *_place(error.stack, "  raised at ")]


def _who(helper: Helper) -> str:
    if helper.pid:
        return f"its child {helper.name}"
    return f"its thread {helper.name}" if helper.name else "a native thread"


def _callers(stack: Stack) -> list[str]:
    """Return the chain of the user's own frames that leads to the innermost one."""
    innermost = innermost_user_frame(stack)
    own = [frame for frame in reversed(stack) if is_user_frame(frame) and "/bin/" not in frame.file]
    own = own[:-1] if own and own[-1] == innermost else own
    if own and own[0].function == "<module>" and re.search(r"main\b.*\(", own[0].text):
        del own[0]  # Every rank has called main().
    names = list(dict.fromkeys(f"{place_of(frame)} {frame.function}" for frame in own))
    if len(names) > _MOST_CALLERS:
        names[2 : 3 - _MOST_CALLERS] = ["..."]
    chain = " ".join(f"{name} >".replace(" ", "\0") for name in names)
    lines = textwrap.wrap(chain, 136, break_on_hyphens=False, break_long_words=False)
    return [f"    {line}".replace("\0", " ") for line in lines]


def _place(stack: Stack, label: str = "") -> list[str]:
    lines = (
        f"    {label + name_of(frame):34}   {frame.text}" for frame in user_frame_as_stack(stack)
    )
    return [shorten(line.rstrip(), 140) for line in lines]


def full_stacks(evidence: Evidence) -> list[str]:
    lines = []
    for group in fold(evidence.ranks, lambda rank: (doing(rank), tuple(_stacks(rank)))):
        pids = some(str(rank.pid) for rank in group)
        lines += ["", f"{_header(evidence, group).strip()}, pid {pids}"]
        for title, stack in _stacks(group[0]):
            lines += [f"  {part}" for part in title.split("\n")]
            for frame in reversed(stack):
                lines.append(f'    File "{frame.file}", line {frame.line}, in {frame.function}')
                lines += [f"      {frame.text}"] if frame.text else []
    return lines


def _stacks(rank: Rank) -> list[tuple[str, Stack]]:
    condition = rank.condition
    titled = [
        ("main thread, most recent call last:", rank.stack),
        ("its pending collective was issued at:", condition.details.issued_at),
        ("its DataLoader worker:", condition.details.worker),
        ("it began to leave at:", () if rank.error else condition.left_from),
        *((f"{_who(helper)}:", helper.stack) for helper in helpers_of(rank)),
    ]
    if error := rank.error:
        title = error.label if error.type else "it died at:"
        titled[:0] = [(title, error.stack), ("first raised in its worker, at:", error.worker)]
    return [(title, stack) for title, stack in titled if stack]
