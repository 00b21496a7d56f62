"""Work out a rank's state from its samples, and when it last showed life or made progress.

The observer passes each sample of a rank to that rank's `Activity`. A sample combines what /proc
shows with the latest answer of the probe, which is safelaunch's code inside the rank. judge/life.py
defines what counts as a sign of life, and model/states.py describes the states.
"""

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

_MOST_PLACES = 500  # A rank that is seen at more places than this counts as making progress.
_IDLE_SHARE_OF_A_CORE = 0.003  # A loop that polls ten times a second stays below this.

# A thread's status, as /proc/PID/stat gives it.
_STOPPED_BY_A_SIGNAL = "T"
_STOPPED_BY_A_TRACER = "t"  # such as gdb
_UNINTERRUPTIBLE = ("D", "I")


class Activity:
    """The state of one rank, kept up to date from sample to sample."""

    def __init__(self) -> None:
        self.state = WORKING
        self.signs = Signs()  # the signs of life in the latest sample
        self.wait = Wait()  # what the main thread waits for, by its system call and its stack
        self.inside = ""  # the call in which it waits for other ranks; empty unless WAITING
        self.status = ""  # the main thread's status letter in /proc
        self.is_attended = False  # A person at a terminal or a debugger can make it continue.
        self.main_is_idle = False  # The main thread used next to no CPU time, whatever others did.

        # Times on the loop's clock. NOW means "in the latest sample".
        # The first four are as in model.Rank.
        self.last_alive_at = NOW
        self.last_working_at = NOW
        self.last_progress_at = NOW
        self.last_collective_at = NOW
        self.at_this_line_since = NOW  # when the main thread last moved or finished a collective
        self.last_busy_at = NOW  # when the rank last did more than move a few bytes

        self._detector = LifeDetector()
        self._last_sample = Sample()
        # What the rank has done since it last completed a round of work (see `_track_progress`).
        self._places_seen: set[int] = set()  # in the user's code
        self._has_finished_collective = False
        self._has_worked = False

    @property
    def is_plainly_working(self) -> bool:
        """Whether the main thread computes and moves on, so that /proc need not be read in full."""
        return self.signs.computes and self.at_this_line_since == NOW and not self.inside

    @property
    def is_uninterruptible(self) -> bool:
        """Whether the rank is STOPPED inside the kernel, and not by a signal.

        A job whose ranks were all suspended by a signal is not timed out. A rank that is stuck in
        the kernel must not get that allowance.
        """
        return self.state == STOPPED and self.status != _STOPPED_BY_A_SIGNAL

    @property
    def shown_wait(self) -> Wait:
        """The wait to put into the evidence, which is empty unless the main thread is blocked.

        The wait of a working thread changes all the time, and means nothing.
        """
        only_others_work = self.state == WORKING and self.main_is_idle
        if self.state in (IDLE, STOPPED, DEBUGGER) or only_others_work:
            return self.wait
        return Wait()

    @property
    def summary(self) -> str:
        """The state and the strongest sign of life, in words for the debug log."""
        if not self._last_sample.now:
            return "starting"
        state = f"{self.state} in {self.inside}" if self.inside else self.state
        return f"{state}; sign of life: {self._strongest_sign()}"

    def _strongest_sign(self) -> str:
        """Return words for the strongest sign of life in the latest sample."""
        if self.last_alive_at != NOW:
            return "none"
        if self.signs.goes_on:
            return "it has finished a collective or reached a new line"
        if self.signs.has_io_or_wakeup:
            return "it has moved a byte or been woken"
        if self._last_sample.gpu_works:
            return "its GPU works"
        if self.signs.is_helped:
            return "its other threads or its children work"
        if self.signs.computes:
            return "it uses the CPU"
        if self.signs.is_hidden:
            return "/proc hides what it does"
        return "it is in a debugger"

    def update(self, sample: Sample, status: str, wait: Wait, probe: ProbeState) -> None:
        """Take in a new sample. `status` and `wait` describe the main thread, as /proc shows it."""
        self.status = status
        self.wait = wait
        previous = self._last_sample

        call = _certain_wait(probe)
        place = _place_of_main_thread(probe.stack, call)
        has_moved = place != previous.place or probe.has_finished_collective
        if has_moved and probe.stack is not None:
            probe.forget_record()
        if not call and not has_moved:
            call = _inferred_wait(probe, wait)

        sample = sample._replace(has_finished_collective=probe.has_finished_collective, place=place)
        if call in (RENDEZVOUS, AGENT):
            # Each try to connect reads /etc/hosts and may log a warning. That is no sign of life.
            sample = sample._replace(moved=0, wakeups={})
        self._last_sample = sample

        self.signs = self._detector.signs_in(sample)
        self.main_is_idle = _is_main_thread_idle(probe, seconds=sample.now - previous.now)
        debugger = debugger_of(probe.stack or ())
        self.is_attended = self._is_attended(probe, debugger)
        self.state = self._choose_state(call, debugger)
        self.inside = call if self.state == WAITING else ""
        self._update_times(probe, call, has_moved, previous.now)

    def _is_attended(self, probe: ProbeState, debugger: str) -> bool:
        """Return whether a person can make the rank continue.

        `debugger` is the one that has paused the main thread, if any. pdb alone is not enough,
        since it may be reading a pipe that nobody writes to. debugpy has a person at its other end.
        """
        if self.wait.kind is Awaited.PROMPT or self.status == _STOPPED_BY_A_TRACER:
            return True
        is_another_thread_paused = probe.answer.is_debugged and not debugger
        return debugger == "debugpy" or is_another_thread_paused

    def _choose_state(self, call: str, debugger: str) -> str:
        """Return the rank's state. `call` is the distributed call that it is in, if any."""
        signs = self.signs
        if self.status == _STOPPED_BY_A_SIGNAL:
            return STOPPED
        if self.is_attended or debugger:
            return DEBUGGER
        if signs.goes_on or signs.has_io_or_wakeup or (signs.is_helped and not call):
            return WORKING
        if call:
            return WAITING
        if signs.computes:
            return SPINNING
        if signs.is_hidden:
            return UNKNOWN
        return STOPPED if self.status in _UNINTERRUPTIBLE else IDLE

    def _update_times(
        self, probe: ProbeState, call: str, has_moved: bool, previous_sample_at: float
    ) -> None:
        """Update the times at which each kind of activity was last seen."""

        def updated(time: float, has_happened: bool) -> float:
            """Return NOW while the thing happens, and after that the time when it was last seen."""
            is_first_sample = not previous_sample_at
            return NOW if has_happened or is_first_sample else min(time, previous_sample_at)

        signs = self.signs
        is_alive = signs.show_life(bool(call)) or self.state == DEBUGGER
        has_progressed = self._track_progress(probe)
        is_busy = signs.goes_on or signs.is_helped or (signs.computes and not call)
        self.last_alive_at = updated(self.last_alive_at, is_alive)
        self.last_working_at = updated(self.last_working_at, self.state == WORKING)
        self.last_progress_at = updated(self.last_progress_at, has_progressed)
        self.last_collective_at = updated(self.last_collective_at, probe.has_finished_collective)
        self.at_this_line_since = updated(self.at_this_line_since, has_moved)
        self.last_busy_at = updated(self.last_busy_at, is_busy)

    def _track_progress(self, probe: ProbeState) -> bool:
        """Note what the rank did in this sample, and return whether that amounts to progress.

        Progress is a new place in the user's code, or a round of work: both computing and finishing
        a collective. A script that has no other ranks, or whose collectives cannot be counted, need
        only compute in its main thread. This only decides when the user gets a note.
        """
        place = _hash_of_lines(own_frames(probe.stack or ()))
        has_other_ranks = probe.join is not None and probe.join.world > 1
        if probe.has_finished_collective or not has_other_ranks or not probe.counts_calls:
            self._has_finished_collective = True
        if (self.signs.computes or self.signs.is_helped) and not self.main_is_idle:
            self._has_worked = True

        has_completed_a_round = self._has_finished_collective and self._has_worked
        if has_completed_a_round or len(self._places_seen) > _MOST_PLACES:
            self._places_seen = {place}
            self._has_finished_collective = False
            self._has_worked = False
            return True
        is_new_place = probe.stack is not None and place not in self._places_seen
        self._places_seen.add(place)
        return is_new_place


def _place_of_main_thread(stack: Stack | None, call: str) -> int | None:
    """Return a number that stands for where the main thread is, or None if that is not known."""
    if call in (POLLING_LOOP, RENDEZVOUS, AGENT):
        # A loop that polls, or tries to connect, passes many lines without getting anywhere.
        return hash(call)
    return None if stack is None else _hash_of_lines(stack)


def _hash_of_lines(stack: Stack) -> int:
    """Return a hash of the set of a stack's lines, so that deeper recursion is not a new place."""
    return hash(frozenset(frame.file_and_line for frame in stack))


def _is_main_thread_idle(probe: ProbeState, seconds: float) -> bool:
    """Return whether the main thread did next to nothing in the `seconds` since the last sample."""
    if probe.stack is None or probe.has_finished_collective:
        return False
    cpu_seconds = abs(probe.sampled.cpu - probe.sampled_before.cpu)
    return cpu_seconds < _IDLE_SHARE_OF_A_CORE * seconds


def _certain_wait(probe: ProbeState) -> str:
    """Return the call in which the probe shows the main thread waiting for other ranks, or ""."""
    if probe.stack is None:
        # Older torch holds the GIL during the rendezvous, so that the probe cannot answer.
        return RENDEZVOUS if probe.phase is Phase.JOINING else ""
    if call := distributed_call(probe.stack):
        return call
    if probe.sampled.is_waiting:
        return WAIT
    polls = probe.sampled.polls - probe.sampled_before.polls
    cpu_seconds = probe.sampled.cpu - probe.sampled_before.cpu
    only_polls = polls > 0 and cpu_seconds < polls * timings.WORK_IN_A_POLL
    return POLLING_LOOP if only_polls else ""


def _inferred_wait(probe: ProbeState, wait: Wait) -> str:
    """Return the call in which a main thread that has not moved waits for other ranks, or "".

    This covers the waits in native code, which the stack alone cannot tell from computing.
    """
    is_running = wait.kind is Awaited.NOTHING
    if probe.stack is None:
        # torch.save holds the GIL while it waits for the GPU.
        return LATER_CALL if probe.is_saving and is_running else ""
    if probe.uses_nccl and is_in_a_functional_collective(probe.stack):
        # The first call on a group waits for the other ranks before the Flight Recorder has it.
        return FUNCTIONAL

    possible_call = possible_wait(probe.stack)
    pending_backends = {call.backend for call in probe.record.pending if call.is_awaited}
    if "nccl" in pending_backends:
        # The host has run past the collective, and spins in whichever call next needs the GPU.
        return possible_call or (LATER_CALL if is_running else "")
    # gloo waits on a futex, and NCCL sleeps in a loop under TORCH_NCCL_BLOCKING_WAIT.
    sleeps = wait.kind in (Awaited.LOCK, Awaited.SLEEP, Awaited.UNKNOWN)
    may_have_a_pending_call = bool(pending_backends) or not probe.record.is_whole
    return possible_call if sleeps and probe.join and may_have_a_pending_call else ""
