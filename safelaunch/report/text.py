"""Lay out a report as text: the short form for the terminal, and the full stacks for report.txt.

The short form, the "screen", has a headline, rows that say what the ranks are doing, and labelled
paragraphs (`parted:`, `seen:`, `likely:`, `fix:`). Ranks that look the same share a row, and a row
shows the user's own line of code before any library's.

The verdict is the diagnosis as data, and its culprits are the ranks that it blames. The evidence is
the state of every rank. An inspection is a detailed reading that is made of only a few ranks.
"""

from __future__ import annotations

import re
import textwrap
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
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

# Limits in lines.
_SCREEN_HEIGHT = 30
_FIXED_LINES = 3  # kept free for the headline and the blank lines around it
_MOST_RANK_LINES = 18
_MOST_MESSAGE_LINES = 10
# Limits in characters.
_WIDTH = 100  # of wrapped paragraphs
_CODE_WIDTH = 140  # of lines that show code or values
_CALLERS_WIDTH = 136
_ERROR_WIDTH = 120  # of an error in a rank's row
_LONGEST_REPEATED_ERROR = 60  # A longer message is not repeated below the headline.

_MOST_CALLERS = 5
_MOST_HELPERS = 2  # threads and child processes to show for one rank
_NO_BREAK = "\0"  # stands in for a space at which textwrap must not break a line
_COLOURED_HEADLINE = "\x1b[1;31m{}: \x1b[0m\x1b[1m{}\x1b[0m"  # a red label, and a bold summary
_FAILING = "failing"  # the state shown for a rank that has raised an error and is still running
_WARNING_LABELS = {"stall": "warning: possible stall", "refused": "warning"}
_STATE_TEXTS = {SPINNING: "busy", DEBUGGER: "in a debugger, or at a prompt", LOST: "not heard from"}
_GPU_TEXTS = {
    Gpu.WORKS: "its GPU works",
    Gpu.SPINS: "its GPU is held by a kernel that shows no work",
}


class Report(NamedTuple):
    """A verdict together with its summary, its advice and all else that a report shows."""

    verdict: Verdict
    evidence: Evidence
    summary: str
    advice: tuple[AdviceLine, ...] = ()
    is_warning: bool = False  # The job is still running.
    about: Mapping[str, Any] = {}  # the run's command, job id and times, by the keys of report.json
    pace: Pace = Pace()
    warnings: tuple[JobWarning, ...] = ()  # earlier warnings of this run, as about its weights


def _label(report: Report) -> str:
    """Return the start of the headline, such as `deadlock [collective-mismatch]`."""
    verdict = report.verdict
    kind = "deadlock" if verdict.proven else verdict.outcome.replace("stalled", "stall")
    if report.is_warning and verdict.is_a_cycle:
        kind = "warning: likely deadlock"
    elif report.is_warning:
        kind = _WARNING_LABELS.get(kind, f"warning: {kind}")
    return f"{kind} [{verdict.cause}]" if verdict.cause else kind


def headline(report: Report) -> str:
    """Return the report's first line: the outcome, the cause and the summary."""
    return f"{_label(report)}: {report.summary}"


def screen(report: Report, footer: str = "", colour: bool = False) -> str:
    """Return the short report. The ranks' rows get the room that the other parts leave."""
    template = _COLOURED_HEADLINE if colour else "{}: {}"
    first_line = template.format(_label(report), safe(report.summary))
    message = _error_message(report)
    below = [differences.only_some_ran(report.verdict), _explanation(report), footer.splitlines()]
    room = _SCREEN_HEIGHT - _FIXED_LINES - len(as_paragraphs([message, *below]))
    rows = _rank_section(report, min(room, _MOST_RANK_LINES))
    lines = map(safe, as_paragraphs([message, rows, *below]))
    return "\n".join([f"safelaunch: {first_line}", *lines, ""])


def as_paragraphs(sections: Iterable[Sequence[str]]) -> list[str]:
    """Return the lines of all sections that are not empty, with a blank line before each."""
    lines = []
    for section in sections:
        if section:
            lines += ["", *section]
    return lines


def _rank_section(report: Report, most_lines: int) -> list[str]:
    """Return the part of the screen that shows what the ranks are doing."""
    verdict = report.verdict
    evidence = report.evidence
    if verdict.outcome == "refused" and verdict.where:
        # A job is refused because of one line of its script, so the ranks' states do not matter.
        return [line.removeprefix("  ") for line in _source_line((verdict.where,))]

    def is_cut_off(rank: Rank) -> bool:
        """Return whether the rank has only lost its connection to a rank that crashed."""
        is_a_bystander = verdict.cause == "rank-crashed" and rank.number not in verdict.culprits
        return is_a_bystander and failures.has_lost_its_peer(rank.error)

    by_cut_off = grouped(evidence.ranks, is_cut_off)
    # Ranks that were cut off have nothing to add, so they share one last line.
    lines = ranks(evidence._replace(ranks=tuple(by_cut_off[False])), verdict, most_lines - 1)
    if cut_off := by_cut_off[True]:
        their = "their" if len(cut_off) > 1 else "its"
        lines.append(_row(cut_off, f"only lost {their} connection"))
    return lines


def _error_message(report: Report) -> list[str]:
    """Return the blamed rank's error message, wrapped, unless the headline has all of it."""
    verdict = report.verdict
    if verdict.cause not in ("rank-crashed", "stuck-exiting"):
        return []
    error = verdict.subjects[0].error
    if not error:
        return []
    text = safe_lines(error.text.expandtabs(2)).strip()
    if error.worker:
        # The text holds the worker's traceback, which is indented. Keep only the message after it.
        text = re.split(r"(?m)^  .*\n(?=\S)", text)[-1]
    if text in report.summary:
        return []
    indent = "  "
    lines = []
    for line in text.split("\n"):
        lines += textwrap.wrap(line, _WIDTH - len(indent), break_on_hyphens=False)
    lines = _without_the_middle(lines, _MOST_MESSAGE_LINES, keep_last=1)
    return [indent + line for line in lines]


def _without_the_middle(items: list[str], most: int, keep_last: int) -> list[str]:
    """Cut a list to `most` items by putting `...` in place of those before the last `keep_last`."""
    if len(items) <= most:
        return items
    keep_first = most - keep_last - 1
    return [*items[:keep_first], "...", *items[-keep_last:]]


def _explanation(report: Report) -> list[str]:
    """Return the labelled paragraphs: where the ranks diverged, what was seen, and the advice."""
    verdict = report.verdict
    parted = differences.parted(verdict) + differences.still_in(verdict, report.evidence)
    items = [AdviceLine("parted" if index == 0 else "", line) for index, line in enumerate(parted)]
    if verdict.subjects:
        items += [AdviceLine("seen", f"{finding}.") for finding in verdict.subjects[0].failure.seen]
    items += report.advice
    if verdict.cause in (None, "no-progress"):  # Beside any other cause, the pace only distracts.
        items.append(AdviceLine("pace", pace_text.holder(report.pace)))
    return _labelled(items)


def warning_lines(warning: JobWarning) -> list[str]:
    """Return the headline, `seen:` and `fix:` lines of a warning, such as one about NaN weights."""
    items = [AdviceLine("seen", warning.seen), AdviceLine("fix", warning.fix)]
    return [f"warning [{warning.cause}]: {warning.summary}", *_labelled(items)]


def _labelled(items: Sequence[AdviceLine]) -> list[str]:
    """Return each item as a wrapped paragraph after its label. An empty text gives no paragraph."""
    wrapper = textwrap.TextWrapper(
        _WIDTH, subsequent_indent=" " * 10, break_on_hyphens=False, break_long_words=False
    )
    lines = []
    for item in items:
        label = f"{item.label}:" if item.label else ""
        wrapper.initial_indent = f"  {label:8}"
        # No line may end between "rank" and its number.
        text = re.sub(r"(?<=rank) (?=[0-9])|(?<=ranks) (?=[0-9])", _NO_BREAK, item.text)
        lines += [line.replace(_NO_BREAK, " ") for line in wrapper.wrap(text)]
        lines += [" " * 12 + line for line in item.to_copy]
    return lines


def group_alike(all_ranks: Sequence[Rank], key: Callable[[Rank], Hashable]) -> list[list[Rank]]:
    """Group the ranks that have the same key and are in the same collective call.

    Thousands of ranks may share one `Condition`, so the key is computed only once for each.
    """
    cached_key = cached_by_condition(key)

    def key_and_call(rank: Rank) -> object:
        call = rank.oldest_call
        if not call:
            return cached_key(rank), None
        # A row shows no sequence number for a send or receive, so that must not split a group.
        return cached_key(rank), (call.label, call.size, call.is_message or call.sequence)

    return list(grouped(all_ranks, key_and_call).values())


def ranks(evidence: Evidence, verdict: Verdict, most_lines: int = _MOST_RANK_LINES) -> list[str]:
    """Return the rows that say what each group of ranks is doing.

    The culprits come first, and then the other groups from the largest down. Groups that do not fit
    in `most_lines` are only counted, but the first is always shown.
    """
    culprits = set(verdict.culprits)
    by_blame = grouped(evidence.ranks, lambda rank: rank.number in culprits)
    groups = [
        *group_alike(by_blame[True], appearance),
        *sorted(group_alike(by_blame[False], appearance), key=len, reverse=True),
    ]
    lines: list[str] = []
    for index, group in enumerate(groups):
        header = _header(evidence, group)
        error = group[0].error
        if index == 0 and verdict.cause == "rank-crashed" and error:
            # The headline has this error's message already, so a long one is not repeated.
            is_long = len(error.text) > _LONGEST_REPEATED_ERROR
            if is_long and error.type not in ("", "SystemExit"):
                header = _row(group, f"raised {error.type}{_steps_done(group)}")
        shown = next((rank for rank in group if rank.details.inspection), group[0])
        entry = [header, *_detail_lines(shown, differences.values_of(group, verdict))]
        if lines and len(lines) + len(entry) > most_lines:
            left_out = sum(map(len, groups[index:]))
            return [*lines, f"  and {count(left_out, 'other rank')}"]
        lines += entry
    return lines


def appearance(rank: Rank) -> Hashable:
    """Return a key that is equal for ranks whose rows would read the same, apart from pids.

    Most of what an inspection adds is left out. Only a few ranks are inspected, and those must stay
    in one group with the ranks that are like them.
    """
    details = "".join(_detail_lines(rank.with_details(inspection=None, issued_at=())))
    inspection = rank.details.inspection
    retried_error = inspection.retried.label if inspection and inspection.retried else None
    return _activity(rank), retried_error, re.sub("pid [0-9]+", "", details)


def _row(group: Sequence[Rank], text: str) -> str:
    """Return a line that starts with the group's ranks and hosts, followed by the text."""
    who = words.ranks(rank.number for rank in group)
    hosts = some(rank.host for rank in group)
    who_and_where = f"{who} ({hosts})"
    return f"  {who_and_where:20} {text}"


def _header(evidence: Evidence, group: Sequence[Rank]) -> str:
    """Return a group's first line: its ranks, what they are doing, and for how long."""
    age = evidence.age(max(rank.last_working_at for rank in group))
    is_timed = state_of(group[0]) not in (GONE, LOST, WORKING, _FAILING) and age >= 1
    how_long = f", for {duration(age)}" if is_timed else ""
    activity = _activity(group[0], are_several=len(group) > 1)
    return _row(group, f"{activity}{how_long}{_steps_done(group)}")


def _steps_done(group: Sequence[Rank]) -> str:
    """Return ` (after N optimizer steps)`, or "" unless every rank of the group has made some."""
    steps = [rank.step for rank in group if rank.step]
    if len(steps) < len(group):
        return ""
    least, most = min(steps), max(steps)
    span = count(least, "optimizer step") if least == most else f"{least}-{most} optimizer steps"
    return f" (after {span})"


def state_of(rank: Rank) -> str:
    """Return the state to show. A busy rank that has raised an error is `failing`, not working."""
    is_busy = rank.state in (WORKING, SPINNING, UNKNOWN)
    return _FAILING if is_busy and rank.error else rank.state


def _has_ended(rank: Rank) -> bool:
    """Return whether the rank has exited, or has raised an error and is on its way out."""
    return state_of(rank) in (GONE, _FAILING)


def _activity(rank: Rank, are_several: bool = False) -> str:
    """Return what a rank is doing or how it ended, such as `waits in all_reduce #7`."""
    if _has_ended(rank):
        return shorten(how_it_ended(rank, are_several), _ERROR_WIDTH)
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
    return _STATE_TEXTS.get(rank.state, rank.state)


def _detail_lines(rank: Rank, values: Sequence[str] = ()) -> list[str]:
    """Return the lines below a rank's header: where it is or was, and what it waits for.

    `values` are lines with the values of its variables.
    """
    if _has_ended(rank):
        return [*_where_it_ended(rank), *_gpu_fault_line(rank)]
    return [
        *_error_of_a_live_rank(rank),
        *_gpu_fault_line(rank),
        *_where_it_is(rank, values),
        *_what_it_waits_for(rank),
        *_gpu_state_line(rank),
    ]


def _where_it_ended(rank: Rank) -> list[str]:
    """Return the place of an ended rank's error, or else the place at which it was last seen."""
    lines = []
    if error := rank.error:
        lines += _callers(error.stack)
        lines += _source_line(error.stack)
        lines += _source_line(error.worker, "its worker: ")
    if lines:
        return lines
    was_killed = (rank.code or 0) < 0 and rank.condition.phase is not Phase.EXITING
    # `left_from` is the stack where it exited or left its group, or was last seen before a kill.
    return _source_line(rank.condition.left_from, "last seen at " if was_killed else "")


def _error_of_a_live_rank(rank: Rank) -> list[str]:
    """Return the error, and its place, of a rank that has raised one and has not exited."""
    if not (error := rank.error):
        return []
    return [
        f"    {shorten(how_it_ended(rank), _ERROR_WIDTH)}",
        *_source_line(error.stack, "at "),
        *_source_line(error.worker, "its worker: "),
    ]


def _gpu_fault_line(rank: Rank) -> list[str]:
    fault = rank.failure.gpu_fault
    return [f"    its GPU {fault.gpu} {describe_gpu_fault(fault)}"] if fault else []


def _where_it_is(rank: Rank, values: Sequence[str]) -> list[str]:
    """Return the lines that show where a live rank's main thread and DataLoader worker are."""
    stack = rank.stack
    lines = []
    if rank.error:
        lines += _source_line(stack, "now at ")
    else:
        if rank.condition.phase is Phase.LEFT_GROUP:
            lines += _source_line(rank.condition.left_from, "has left its group at ")
        lines += _callers(stack)
        lines += _source_line(stack)
    if phase := differences.phase_of(stack):
        lines.append(f"      {phase}")
    lines += [shorten(f"      {value}", _CODE_WIDTH) for value in values]
    is_inside_a_library = stack[:1] != user_frame_as_stack(stack)
    if rank.state != WAITING and is_inside_a_library:
        lines.append(f"      inside {name_of(stack[0])}")
    # An asynchronous collective may have been issued at another line than the one that waits.
    if innermost_user_frame(rank.details.issued_at) != innermost_user_frame(stack):
        lines += _source_line(rank.details.issued_at, "issued at ")
    lines += _source_line(rank.details.worker, "its worker: ")
    if not rank.error:
        lines += _caught_exception(rank.condition)
    return lines


def _what_it_waits_for(rank: Rank) -> list[str]:
    """Return the lines on the callback, resource, threads or children that hold a rank up."""
    lines = _source_line(callback_of(rank), "its callback: ")
    lines += [f"    {wait}" for wait in wait_text.describe(rank.condition)]
    one_for_each_stack = {helper.stack: helper for helper in relevant_helpers(rank)}
    for helper in list(one_for_each_stack.values())[:_MOST_HELPERS]:
        if helper.communicates:
            call = distributed_call(helper.stack) or "a collective"
            lines.append(f"    {_helper_name(helper)} waits in {call}")
        else:
            lines.append(f"    {_helper_name(helper)} is at")
        lines += _source_line(helper.stack, "  ")
    return lines


def _gpu_state_line(rank: Rank) -> list[str]:
    """Return a line on what the rank's GPU is doing, if that says anything new."""
    gpu = rank.condition.gpu
    # A GPU is expected to spin while its rank waits in a collective that torch has recorded.
    is_expected = gpu is Gpu.SPINS and rank.record.is_whole and rank.state == WAITING
    return [f"    {_GPU_TEXTS[gpu]}"] if gpu in _GPU_TEXTS and not is_expected else []


def _caught_exception(condition: Condition) -> list[str]:
    """Return lines on the exception that a rank keeps catching, or whose handler it is in."""
    inspection = condition.details.inspection
    handling = condition.details.handling
    if inspection and inspection.retried:
        verb, error = "keeps catching", inspection.retried
    elif handling and handling.stack and is_user_frame(handling.stack[-1]):
        verb, error = "is handling", handling
    else:  # A library may wait inside a handler of its own, which says nothing about the job.
        return []
    first_line, _, _ = safe_lines(error.text).partition("\n")
    line = f"    {verb} {error.type}: {first_line}".removesuffix(": ")
    return [shorten(line, _CODE_WIDTH), *_source_line(error.stack, "  raised at ")]


def _helper_name(helper: Helper) -> str:
    """Return how to refer to one of a rank's other threads or child processes."""
    if helper.pid:
        return f"its child {helper.name}"
    return f"its thread {helper.name}" if helper.name else "a native thread"


def _callers(stack: Stack) -> list[str]:
    """Return the chain of the user's own frames that leads to the innermost one, wrapped."""
    frames = [
        frame for frame in reversed(stack) if is_user_frame(frame) and "/bin/" not in frame.file
    ]
    if frames and frames[-1] == innermost_user_frame(stack):
        del frames[-1]  # That frame gets a line of its own.
    if frames and frames[0].function == "<module>" and re.search(r"main\b.*\(", frames[0].text):
        del frames[0]  # Every rank has called main().
    names = list(dict.fromkeys(f"{place_of(frame)} {frame.function}" for frame in frames))
    names = _without_the_middle(names, _MOST_CALLERS, keep_last=2)
    chain = " ".join(f"{name} >".replace(" ", _NO_BREAK) for name in names)
    lines = textwrap.wrap(chain, _CALLERS_WIDTH, break_on_hyphens=False, break_long_words=False)
    return [f"    {line}".replace(_NO_BREAK, " ") for line in lines]


def _source_line(stack: Stack, label: str = "") -> list[str]:
    """Return a line with the place and code of the stack's innermost user frame, if it has one."""
    frame = innermost_user_frame(stack)
    if not frame:
        return []
    line = f"    {label + name_of(frame):34}   {frame.text}"
    return [shorten(line.rstrip(), _CODE_WIDTH)]


def full_stacks(evidence: Evidence) -> list[str]:
    """Return every stack of every rank as a traceback. Ranks with the same stacks share an entry.

    Each entry starts with a blank line.
    """
    lines = []
    for group in group_alike(evidence.ranks, lambda rank: (_activity(rank), tuple(_stacks(rank)))):
        pids = some(str(rank.pid) for rank in group)
        lines += ["", f"{_header(evidence, group).strip()}, pid {pids}"]
        for title, stack in _stacks(group[0]):
            lines += [f"  {part}" for part in title.split("\n")]
            for frame in reversed(stack):
                lines.append(f'    File "{frame.file}", line {frame.line}, in {frame.function}')
                if frame.text:
                    lines.append(f"      {frame.text}")
    return lines


def _stacks(rank: Rank) -> list[tuple[str, Stack]]:
    """Return each stack that is known of a rank, with its title. An error's stacks come first."""
    titled: list[tuple[str, Stack]] = []
    if error := rank.error:
        titled += [
            (error.label if error.type else "it died at:", error.stack),
            ("first raised in its worker, at:", error.worker),
        ]
    titled += [
        ("main thread, most recent call last:", rank.stack),
        ("its pending collective was issued at:", rank.details.issued_at),
        ("its DataLoader worker:", rank.details.worker),
        ("its last known stack:", () if error else rank.condition.left_from),
        *((f"{_helper_name(helper)}:", helper.stack) for helper in helpers_of(rank)),
    ]
    return [(title, stack) for title, stack in titled if stack]
