"""The report as it is read: like ranks folded, the user's line first."""

from __future__ import annotations

import os
import re
import textwrap
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from ..base import console, words
from ..explain import failures, mismatch, stacks, stalls
from ..model import (
    Evidence,
    Frame,
    Gpu,
    Helper,
    Inspection,
    Pace,
    Phase,
    Rank,
    Stack,
    Verdict,
    torch_calls,
)
from ..model.states import DEBUGGER, GONE, IDLE, LOST, SPINNING, STOPPED, UNKNOWN, WAITING, WORKING
from . import differences, pace, waits
from .case import Advice
from .summary import how_it_ended, what_befell

_MOST_LINES = 14  # of ranks, so that the whole report fits one screen
_WIDTH, _MOST_MESSAGE = 100, 10
_BOLD, _RED, _PLAIN = "\x1b[1m", "\x1b[1;31m", "\x1b[0m"
_FAILING = "failing"
_DOING = {SPINNING: "busy", DEBUGGER: "in a debugger, or at a prompt", LOST: "not heard from"}
_GPU = {Gpu.WORKS: "its GPU works", Gpu.SPINS: "its GPU is held by a kernel that shows no work"}


class Facts(NamedTuple):
    """Which run a report is of."""

    command: tuple[str, ...] = ()
    python: str = ""
    job_id: str = ""
    started: float | None = None
    ended: float | None = None  # None while the job runs on


class Account(NamedTuple):
    """A verdict with its words."""

    verdict: Verdict
    evidence: Evidence
    summary: str
    advice: Advice = Advice()
    is_warning: bool = False
    facts: Facts = Facts()
    pace: Pace = Pace()


def _label(account: Account) -> str:
    verdict = account.verdict
    kind = "stall" if verdict.outcome == "stalled" else verdict.outcome
    if verdict.proven:
        kind = "deadlock"
    if account.is_warning:
        kind = "likely deadlock" if verdict.is_a_cycle else kind
        kind = {"stall": "warning: possible stall", "refused": "warning"}.get(
            kind, f"warning: {kind}"
        )
    return f"{kind} [{verdict.cause}]" if verdict.cause else kind


def headline(account: Account) -> str:
    return f"{_label(account)}: {account.summary}"


def screen(account: Account, foot: str = "", colour: bool = False) -> str:
    label, summary = _label(account), console.safe(account.summary)
    head = f"{_RED}{label}: {_PLAIN}{_BOLD}{summary}{_PLAIN}" if colour else f"{label}: {summary}"
    parts = [_message(account), _scene(account), _explanation(account)]
    parts += [[foot]] if foot else []
    lines = [console.safe(line) for part in parts if part for line in ("", *part)]
    return "\n".join([f"safelaunch: {head}", *lines, ""])


def _scene(account: Account) -> list[str]:
    """A job is refused for one line of its script, whatever its ranks are doing by then."""
    verdict = account.verdict
    if verdict.outcome == "refused" and verdict.where:
        return [line[2:] for line in _place((verdict.where,))]
    # Those that only lost their connection to a crashed rank have nothing to add.
    cut_off = [
        r for r in account.evidence.ranks if _is_cut_off(r) and r.number not in verdict.culprits
    ]
    if verdict.cause != "rank-crashed" or not cut_off:
        return ranks(account.evidence, verdict)
    rest = tuple(
        rank
        for rank in account.evidence.ranks
        if not _is_cut_off(rank) or rank.number in verdict.culprits
    )
    lost = (
        f"  {_who_and_where(cut_off):20} only lost {'their' if cut_off[1:] else 'its'} connection"
    )
    return [*ranks(account.evidence._replace(ranks=rest), verdict), lost]


def _is_cut_off(rank: Rank) -> bool:
    return bool(rank.condition.error and failures.has_lost_its_peer(rank.condition.error))


def _message(account: Account) -> list[str]:
    """The error of the rank that is blamed, where the headline has had to cut it."""
    error = account.verdict.subjects[0].condition.error if account.verdict.subjects else None
    if not error or account.verdict.cause not in ("rank-crashed", "stuck-exiting"):
        return []
    text = console.safe_lines(error.text.expandtabs(2)).strip()
    if error.worker:  # Its traceback is of no use here, and the real message follows that.
        text = re.split(r"(?m)^  .*\n(?=\S)", text)[-1]
    if text in account.summary:
        return []
    lines = [
        part
        for line in text.split("\n")
        for part in textwrap.wrap(line, _WIDTH - 2, break_on_hyphens=False)
    ]
    lines = [*lines[: _MOST_MESSAGE - 2], "...", lines[-1]] if len(lines) > _MOST_MESSAGE else lines
    return [f"  {line}" for line in lines]


def _explanation(account: Account) -> list[str]:
    parted = differences.parted(account.verdict, account.evidence)
    items = [("" if at else "parted", line, tuple[str, ...]()) for at, line in enumerate(parted)]
    subjects = account.verdict.subjects
    items += [("seen", f"{each}.", ()) for each in (subjects[0].condition.seen if subjects else ())]
    items += [*account.advice.items(), ("pace", pace.holder(account.pace), ())]
    wrapper = textwrap.TextWrapper(_WIDTH, break_on_hyphens=False, break_long_words=False)
    lines = []
    for label, text, to_copy in (item for item in items if item[1]):
        wrapper.initial_indent, wrapper.subsequent_indent = f"  {label and label + ':':8}", " " * 10
        # No line may end between "rank" and its number.
        wrapped = wrapper.wrap(re.sub(r"(?<=rank) (?=[0-9])|(?<=ranks) (?=[0-9])", "\0", text))
        lines += [line.replace("\0", " ") for line in wrapped]
        lines += [" " * 12 + line for line in to_copy]
    return lines


def fold(every: Sequence[Rank], key: Callable[[Rank], Hashable]) -> list[list[Rank]]:
    folds: dict[Hashable, list[Rank]] = {}
    known: dict[tuple[int, object], list[Rank]] = {}  # thousands of ranks share one condition
    for rank in every:
        call = mismatch.oldest_call(rank)
        alike = id(rank.condition), call and (call.operation, call.sequence, call.size)
        if alike not in known:
            known[alike] = folds.setdefault(key(rank), [])
        known[alike].append(rank)
    return list(folds.values())


def ranks(evidence: Evidence, verdict: Verdict | None = None) -> list[str]:
    culprits = set(verdict.culprits if verdict else ())
    blamed = [rank for rank in evidence.ranks if rank.number in culprits]
    others = [rank for rank in evidence.ranks if rank.number not in culprits]
    folds = [*fold(blamed, _look), *sorted(fold(others, _look), key=len, reverse=True)]
    lines: list[str] = []
    values = differences.values(verdict, evidence) if verdict else {}
    for at, group in enumerate(folds):
        shown = next((rank for rank in group if rank.condition.inspection), group[0])
        entry = [_header(evidence, group), *_places(shown, values.get(shown.number, ""))]
        if lines and len(lines) + len(entry) > _MOST_LINES:
            return [*lines, f"  and {words.count(sum(map(len, folds[at:])), 'other rank')}"]
        lines += entry
    return lines


def _look(rank: Rank) -> Hashable:
    """Only a few are inspected, and those are still like the rest."""
    call = mismatch.oldest_call(rank)
    plain = rank._replace(condition=rank.condition._replace(inspection=None, issued_at=()))
    places = (re.sub(r"pid [0-9]+", "", line) for line in _places(plain))
    return doing(rank), call and call.size, tuple(places)


def _who_and_where(group: Sequence[Rank]) -> str:
    return f"{words.ranks(r.number for r in group)} ({words.some(r.host for r in group)})"


def _header(evidence: Evidence, group: Sequence[Rank]) -> str:
    age = evidence.age(max(rank.progressed for rank in group))
    is_timed = state_of(group[0]) not in (GONE, LOST, WORKING, _FAILING) and age >= 1
    how_long = f", for {words.duration(age)}" if is_timed else ""
    return f"  {_who_and_where(group):20} {doing(group[0], len(group) > 1)}{how_long}"


def state_of(rank: Rank) -> str:
    """A rank that has raised is busy only with dying."""
    is_busy = rank.state in (WORKING, SPINNING, UNKNOWN)
    return _FAILING if is_busy and rank.condition.error else rank.state


def doing(rank: Rank, are_several: bool = False) -> str:
    condition = rank.condition
    if state_of(rank) in (GONE, _FAILING):
        return words.shorten(how_it_ended(rank, are_several), 120)
    if rank.state == WAITING:
        call = mismatch.oldest_call(rank)
        number = f" #{call.sequence}" if call and not call.is_message else ""
        return f"{'wait' if are_several else 'waits'} in {mismatch.call_of(rank)}{number}"
    if rank.state == STOPPED and condition.uninterruptible:
        return "in uninterruptible sleep"
    if rank.state == IDLE and not condition.fresh and condition.stack:
        return "idle, holding the GIL"
    return _DOING.get(rank.state, rank.state)


def _places(rank: Rank, values: str = "") -> list[str]:
    condition, error = rank.condition, rank.condition.error
    lines, is_over = [], state_of(rank) in (GONE, _FAILING)
    if error and not is_over:
        lines.append(f"    {words.shorten(how_it_ended(rank), 120)}")
    if error:
        lines += _place(error.stack, "" if is_over else "at ")
        lines += _place(error.worker, "its worker: ")
    if is_over:
        was_killed = (condition.code or 0) < 0 and condition.phase is not Phase.EXITING
        lines = lines or _place(condition.left_from, "last seen at " if was_killed else "")
    if fault := condition.gpu_fault:
        lines.append(f"    its GPU {fault.gpu} {what_befell(fault)}")
    if is_over:
        return lines
    lines += _place(condition.stack, "now at " if error else "")
    inspection = condition.inspection or Inspection()
    if told := "; ".join(filter(None, (differences.context(inspection), values))):
        lines.append(words.shorten(f"      {told}", 140))
    innermost = condition.stack[0] if condition.stack else None
    if innermost and rank.state != WAITING and innermost != stacks.users_frame(condition.stack):
        lines.append(f"      inside {name_of(innermost)}")
    if stacks.users_frame(condition.issued_at) != stacks.users_frame(condition.stack):
        lines += _place(condition.issued_at, "issued at ")
    lines += _place(condition.worker, "its worker: ")
    lines += _place(stalls.callback_of(rank), "its callback: ")
    lines += [f"    {wait}" for wait in waits.of(condition)]
    lines += _helpers(rank)
    # A GPU that spins is no news beside a rank whose call is on record.
    is_plain = condition.gpu is Gpu.SPINS and rank.record.is_whole and rank.state == WAITING
    return lines + (
        [f"    {_GPU[condition.gpu]}"] if condition.gpu in _GPU and not is_plain else []
    )


def _helpers(rank: Rank) -> list[str]:
    lines = []
    for helper in list({each.stack: each for each in stalls.telling_helpers(rank)}.values())[:2]:
        call = torch_calls.distributed_call(helper.stack) or "a collective"
        lines.append(f"    {_who(helper)} {f'waits in {call}' if helper.communicates else 'is at'}")
        lines += _place(helper.stack, "  ")
    return lines


def _who(helper: Helper) -> str:
    if helper.pid:
        return f"its child {helper.name}"
    return f"its thread {helper.name}" if helper.name else "a native thread"


def _place(stack: Stack, label: str = "") -> list[str]:
    if not (frame := stacks.users_frame(stack)):
        return []
    return [words.shorten(f"    {label + name_of(frame):34}   {frame.text}".rstrip(), 140)]


def name_of(frame: Frame) -> str:
    line = f":{frame.line}" if frame.line else ""
    return f"{os.path.basename(frame.file)}{line} in {frame.function}"


def full_stacks(evidence: Evidence) -> list[str]:
    lines = []
    for group in fold(evidence.ranks, lambda rank: (doing(rank), tuple(_stacks(rank)))):
        pids = f", pid {words.some(str(rank.pid) for rank in group)}"
        lines += ["", _header(evidence, group).strip() + pids]
        for title, stack in _stacks(group[0]):
            lines += [f"  {part}" for part in title.split("\n")]
            for frame in reversed(stack):
                lines.append(f'    File "{frame.file}", line {frame.line}, in {frame.function}')
                lines += [f"      {frame.text}"] if frame.text else []
    return lines


def _stacks(rank: Rank) -> list[tuple[str, Stack]]:
    condition, error = rank.condition, rank.condition.error
    titled = [
        ("main thread, most recent call last:", condition.stack),
        ("its pending collective was issued at:", condition.issued_at),
        ("its DataLoader worker:", condition.worker),
        ("it began to leave at:", condition.left_from if not error else ()),
    ]
    for helper in condition.inspection.helpers if condition.inspection else ():
        titled.append((f"{_who(helper)}:", helper.stack))
    if error:
        title = f"{error.type}: {error.text}" if error.type else "it died at:"
        titled[:0] = [(title, error.stack), ("first raised in its worker, at:", error.worker)]
    return [(title, stack) for title, stack in titled if stack]
