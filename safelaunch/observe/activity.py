"""From each sample of one rank to its state, and to when it last showed life or got anywhere."""

from __future__ import annotations

from ..base import timings
from ..judge.life import LifeDetector, Sample, Signs
from ..model import NOW, Awaited, Stack, Wait
from ..model.stacks import debugger_of, own_frames
from ..model.states import DEBUGGER, IDLE, SPINNING, STOPPED, UNKNOWN, WAITING, WORKING, Phase
from ..model.torch_calls import (
    AGENT,
    FUNCTIONAL,
    LATER_CALL,
    POLLING_LOOP,
    RENDEZVOUS,
    WAIT,
    distributed_call,
    is_in_a_functional_collective,
    possible_wait,
)
from .probes import ProbeState

_MOST_LINES = 500
_IDLE_SHARE_OF_A_CORE = 0.003  # A loop that polls ten times a second stays below this.


class Activity:
    def __init__(self) -> None:
        self.state, self.signs, self.wait = WORKING, Signs(), Wait()
        self.inside = ""  # the call in which it waits for its peers
        self.status = ""  # of its main thread, as /proc has it
        self.is_attended = False
        self.main_is_idle = False  # It has used next to no CPU time, whatever other threads do.
        self.last_alive_at = self.last_working_at = self.last_progress_at = (
            self.last_collective_at
        ) = NOW  # as in model.Rank
        self.at_this_line_since = NOW  # at the place where its main thread stands
        self.last_busy_at = NOW  # when it last did more than move a few bytes
        self._detector = LifeDetector()
        self._last = Sample()
        self._lines: set[int] = set()  # of the user's code, that it has been at since it advanced
        self._has_finished_collective = self._has_worked = False  # since then

    @property
    def is_plainly_working(self) -> bool:
        """Its main thread computes and goes on, so nothing else need be read."""
        return self.signs.computes and self.at_this_line_since == NOW and not self.inside

    @property
    def shown_wait(self) -> Wait:
        """That of a rank that works changes all the time, and says nothing."""
        stands_still = self.state in (IDLE, STOPPED, DEBUGGER)
        return (
            self.wait if stands_still or (self.state == WORKING and self.main_is_idle) else Wait()
        )

    @property
    def summary(self) -> str:
        """The state and the strongest sign of life, in words for the debug log."""
        if not self._last.now:
            return "starting"
        signs = self.signs
        in_order = {
            "it has finished a collective or reached a new line": signs.goes_on,
            "it has moved a byte or been woken": signs.is_fed,
            "its GPU works": self._last.gpu_works,
            "its other threads or its children work": signs.is_helped,
            "it uses the CPU": signs.computes,
            "/proc hides what it does": signs.is_hidden,
        }
        shown = (text for text, is_shown in in_order.items() if is_shown)
        sign = next(shown, "it is in a debugger") if self.last_alive_at == NOW else "none"
        return f"{self.state}{self.inside and f' in {self.inside}'}; sign of life: {sign}"

    def update(self, sample: Sample, status: str, wait: Wait, probe: ProbeState) -> None:
        self.status, self.wait, stack = status, wait, probe.stack
        call = _certain_wait(probe)
        # A loop that polls, or tries to connect, is at many lines and yet in one place.
        place = hash(call) if call in (POLLING_LOOP, RENDEZVOUS, AGENT) else _place(stack)
        is_in_one_place = place == self._last.place and not probe.has_finished_collective
        if not is_in_one_place and stack is not None:
            probe.forget_record()
        call = call or (_inferred_wait(probe, wait) if is_in_one_place else "")
        sample = sample._replace(has_finished_collective=probe.has_finished_collective, place=place)
        if call in (RENDEZVOUS, AGENT):  # Each attempt reads /etc/hosts, and may log a warning.
            sample = sample._replace(moved=0, wakeups={})
        last = self._last
        self._last = sample
        self.signs = signs = self._detector.signs_in(sample)
        main_cpu = abs(probe.sampled.cpu - probe.sampled_before.cpu)
        is_asleep = main_cpu < _IDLE_SHARE_OF_A_CORE * (sample.now - last.now)
        self.main_is_idle = is_asleep and stack is not None and not probe.has_finished_collective
        self.state = self._state(call, probe)
        self.inside = call if self.state == WAITING else ""

        def when(has_happened: bool, before: float) -> float:
            return NOW if has_happened or not last.now else min(before, last.now)

        self.last_alive_at = when(
            signs.show_life(bool(call)) or self.state == DEBUGGER, self.last_alive_at
        )
        self.last_working_at = when(self.state == WORKING, self.last_working_at)
        self.last_progress_at = when(self._advances(probe), self.last_progress_at)
        self.last_collective_at = when(probe.has_finished_collective, self.last_collective_at)
        self.at_this_line_since = when(not is_in_one_place, self.at_this_line_since)
        stirs = signs.goes_on or signs.is_helped or (signs.computes and not call)
        self.last_busy_at = when(stirs, self.last_busy_at)

    def _state(self, call: str, probe: ProbeState) -> str:
        signs = self.signs
        paused_by = debugger_of(probe.stack or ())
        # pdb may be reading a pipe that nobody writes to. debugpy has a person at its other end.
        self.is_attended = self.wait.kind is Awaited.PROMPT or self.status == "t"
        self.is_attended |= paused_by == "debugpy" or (probe.answer.is_debugged and not paused_by)
        if self.status == "T":
            return STOPPED
        if self.is_attended or paused_by:
            return DEBUGGER
        if signs.goes_on or signs.is_fed or (signs.is_helped and not call):
            return WORKING
        if call:
            return WAITING
        if signs.computes:
            return SPINNING
        if signs.is_hidden:
            return UNKNOWN
        return STOPPED if self.status in ("D", "I") else IDLE

    def _advances(self, probe: ProbeState) -> bool:
        """It has reached a new line, or works between its collectives.

        A lone script need only work, in its main thread. This decides only when a note is given.
        """
        line = _place(own_frames(probe.stack or ()))
        signs = self.signs
        self._has_finished_collective |= probe.has_finished_collective or not (
            probe.join and probe.join.world > 1
        )
        self._has_finished_collective |= not probe.counts_calls
        self._has_worked |= (signs.computes or signs.is_helped) and not self.main_is_idle
        if (self._has_finished_collective and self._has_worked) or len(self._lines) > _MOST_LINES:
            self._lines, self._has_finished_collective, self._has_worked = {line or 0}, False, False
            return True
        is_new = probe.stack is not None and line not in self._lines
        self._lines.add(line or 0)
        return is_new


def _place(stack: Stack | None) -> int | None:
    """A function that calls itself again has reached no new line."""
    return None if stack is None else hash(frozenset(frame[:2] for frame in stack))


def _certain_wait(probe: ProbeState) -> str:
    """The call in which the main thread waits for its peers, as its probe shows."""
    answer = probe.sampled
    before = probe.sampled_before
    if probe.stack is None:  # Older torch holds the GIL in the rendezvous.
        return RENDEZVOUS if probe.phase_record.phase is Phase.JOINING else ""
    if call := distributed_call(probe.stack):
        return call
    if answer.is_waiting:
        return WAIT
    polls = answer.polls - before.polls
    return (
        POLLING_LOOP
        if polls > 0 and answer.cpu - before.cpu < polls * timings.WORK_IN_A_POLL
        else ""
    )


def _inferred_wait(probe: ProbeState, wait: Wait) -> str:
    """Given that the main thread stands in one place: the call in which it waits, if it does."""
    if probe.stack is None:
        return LATER_CALL if probe.is_saving and wait.kind is Awaited.NOTHING else ""
    place = possible_wait(probe.stack)
    backends = {call.backend for call in probe.record.pending if call.is_awaited}
    if probe.uses_nccl and is_in_a_functional_collective(probe.stack):
        return FUNCTIONAL  # The first on a group waits for its peers before any entry.
    if "nccl" in backends:  # The host has run on, and spins in whichever call next needs the GPU.
        return place or (LATER_CALL if wait.kind is Awaited.NOTHING else "")
    # gloo sleeps on a futex, and NCCL naps under TORCH_NCCL_BLOCKING_WAIT.
    sleeps = wait.kind in (Awaited.LOCK, Awaited.SLEEP, Awaited.UNKNOWN)
    return place if sleeps and probe.join and (backends or not probe.record.is_whole) else ""
