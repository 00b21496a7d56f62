"""Keep track of which of the job's processes are ranks, and of how each has ended.

A supervisor (one safelaunch process that watches ranks) comes by its ranks in two ways:

- "Started" ranks are the processes that it has started itself. Each such process is a rank's "top".
  It may be a wrapper, such as a shell script, with the Python that trains somewhere below it. The
  rank then "follows" that Python.
- "Found" ranks were started by the one process that the supervisor started, which may be torchrun,
  or a script that uses mp.spawn or Lightning. They are recognised by what their probes report. A
  probe is safelaunch's code inside each of the job's Python processes.

The watcher calls `Roster.refresh` before each sample.

A rank's profile is the record of how it spends its time, from which the job's pace is worked out.
"""

from __future__ import annotations

import os
import re
import signal
from collections import Counter
from collections.abc import Iterable
from math import inf

from ..base import procfs, timings
from ..base.addresses import clean
from ..base.iterables import first
from ..base.launch import Starts
from ..base.procfs import descendants, is_alive, oom_kills
from ..judge.outcomes import first_failure
from ..model import Gpu, GpuReading, Join, Stack
from ..model.torch_calls import is_launcher_stack
from ..process.children import job_pids
from .activity import Activity
from .probes import Probe, Probes, ProbeState
from .profile import Profile

Tops = Iterable[tuple[int, int]]  # the rank number and the pid of each process that we started


class LocalRank:
    """All that this supervisor has learnt about one of its ranks.

    Several modules write to it, each to its own fields, as the comments below say. observer.py
    condenses it into an immutable `model.Rank`.
    """

    def __init__(self, number: int, top: int) -> None:
        # Written by the Roster:
        self.number = number
        self.top = top  # the pid that was started as this rank, which may be a wrapper's
        self.pid = top  # the pid of the process that trains
        self.probe: Probe | None = None  # of that process; None if it has none
        # The exit code of `top`, negative for a signal. None while it runs, or if it is not known.
        self.code: int | None = None
        self.ended_at: float | None = None  # when `top` ended, on the loop's clock; None if it runs
        self.oom = False  # The kernel's OOM killer has killed it.
        # These three describe ranks that it has started itself, as in `model.Setup`.
        self.own_group: Stack = ()
        self.own_endpoint = ""
        self.own_ranks: tuple[int, ...] = ()

        # Written by gpu_source.py:
        self.gpu = Gpu.UNSEEN  # what its GPU did in the latest sample
        self.gpus: list[GpuReading] = []  # the GPUs on which NVML last listed it

        # Written by proc_source.py, from its thread:
        self.resident = 0  # bytes of memory, when it was last sampled

        # Written by observer.py. gpu_source.py also adds its readings to the profile.
        self.failure_findings: tuple[str, ...] | None = None  # None unless the rank has failed
        self.activity = Activity()
        self.profile = Profile()

    @property
    def probe_state(self) -> ProbeState:
        """What its probe has reported. With no probe it is empty, so callers need not check."""
        return self.probe or ProbeState()

    @property
    def gpu_works(self) -> bool:
        """Whether its GPU was computing in the latest sample, which counts as a sign of life."""
        return self.gpu is Gpu.WORKS

    @property
    def is_alive(self) -> bool:
        """Whether its top process still runs, or the process that trains has outlived that."""
        return self.ended_at is None or (self.pid != self.top and is_alive(self.pid))

    @property
    def root(self) -> int:
        """The pid of its top process, or of the one that trains once the top has ended."""
        return self.top if self.ended_at is None else self.pid

    def follow(self, probe: Probe) -> None:
        """Take that probe's process for the one that trains. A new process starts afresh."""
        if probe.pid != self.pid:
            self.activity = Activity()
            self.profile = Profile()
        self.pid = probe.pid
        self.probe = probe


class Roster:
    """The ranks of one supervisor, for one attempt (one start of the ranks)."""

    def __init__(self, probes: Probes, tops: Tops, discovers: bool, starts: Starts) -> None:
        self.probes = probes
        self.loop = probes.loop
        self.discovers = discovers  # Ranks are to be looked for below the process that we started.
        self.starts = starts  # the kind of thing that we have started
        self.started = [LocalRank(number, pid) for number, pid in tops]
        # The found ranks, by pid. The process that we started is among them if it is a rank too.
        self.found: dict[int, LocalRank] = {}
        self._oom_kills = oom_kills()  # our cgroup's count, as last read
        self._last_oom_kill_at = -inf  # when that count was last seen to rise
        self._retired: set[int] = set()  # pids that were taken out of `found`, and must not return

    @property
    def ranks(self) -> list[LocalRank]:
        """The ranks to sample and report on: as a rule the found ones, if there are any."""
        found = sorted(self.found.values(), key=lambda rank: rank.number)
        if not found:
            return self.started
        parent = self.started[0]
        live = [rank for rank in found if rank.is_alive]
        if parent.is_alive:
            # A script whose ranks have all ended may start more, and until then it is the one to
            # watch.
            return found if live or self.starts.is_any_launcher else self.started
        # A parent that fails soon after one of its ranks has only passed that failure on. Otherwise
        # the failure is its own, and it must be reported.
        cutoff = (parent.ended_at or 0) - timings.PARENT_FOLLOWS
        has_a_rank_just_failed = any(rank.code and (rank.ended_at or 0) > cutoff for rank in found)
        if parent.code and not has_a_rank_just_failed:
            return [parent, *live]
        return found

    @property
    def live(self) -> list[LocalRank]:
        """Those of `ranks` that are still alive."""
        return [rank for rank in self.ranks if rank.is_alive]

    @property
    def known(self) -> list[LocalRank]:
        """All the started and all the found ranks. One process can be both."""
        return [*self.started, *self.found.values()]

    @property
    def code(self) -> int:
        """The exit code for the first started rank that has failed, or 0 if none has."""
        return first_failure((rank.ended_at or 0, rank.code or 0) for rank in self.started)

    @property
    def has_ranks_below_top(self) -> bool:
        """Whether the process that we started has started ranks of its own.

        If so, that process may outlive or replace a failed rank, and its exit code matters too.
        """
        return any(pid != self.started[0].top for pid in self.found)

    def numbers_by_pid(self) -> dict[int, int]:
        """Return the number of each of `ranks`, by the pid of its process that trains.

        NVML lists pids, so this is needed to say which ranks hold a GPU's memory.
        """
        return {rank.pid: rank.number for rank in self.ranks}

    def is_scripts_child(self, rank: LocalRank) -> bool:
        """Return whether the script, which is itself a rank, has started this other rank.

        The script then decides what that rank's exit means.
        """
        script = self.started[0].top
        return script in self.found and rank.top != script

    def has_spare_process(self) -> bool:
        """Return whether the job has a process that is neither a rank nor a rank's ancestor.

        Such a process may yet join a rendezvous that waits for more ranks than were launched.
        """
        ranks = {rank.pid for rank in self.ranks}
        wrappers = {pid for rank in self.ranks if rank.probe for pid in rank.probe.ancestors}
        return bool(set(job_pids()) - ranks - wrappers)

    def family(self, rank: LocalRank) -> list[int]:
        """Return the pids of all of a rank's processes, without those of any rank below it.

        Their work counts as the rank's own: on the CPU, on a GPU, or in writing a checkpoint.
        """
        other_ranks = frozenset(other.top for other in self.ranks if other is not rank)
        return [rank.root, *descendants(rank.root, other_ranks)]

    def above_ranks(self) -> list[int]:
        """Return the job's live processes that are above several ranks, and are not ranks.

        A process above a single rank is only that rank's wrapper.
        """
        probe_by_pid = {rank.pid: rank.probe for rank in self.ranks}
        ranks_below: Counter[int] = Counter()
        for probe in probe_by_pid.values():
            if probe:
                ranks_below.update(probe.ancestors)
        return [
            pid
            for pid, count in ranks_below.items()
            if count > 1 and pid not in probe_by_pid and is_alive(pid)
        ]

    def has_driver(self) -> bool:
        """Return whether a process above the ranks may replace them, as a sweep does.

        Any such process may, unless its stack shows a launcher that is known only to wait.
        """
        for pid in self.above_ranks():
            probe = self.probes.by_pid.get(pid)
            if not probe or not is_launcher_stack(probe.answer.stack):
                return True
        return False

    def record_exit(self, pid: int, code: int | None, at: float) -> None:
        """Record that a rank's top process was seen to have ended at time `at`.

        If `code` is None, the exit code is not known yet, and a later call may still supply it.
        """
        for rank in self.known:
            if rank.top != pid or rank.code is not None:
                continue
            rank.code = code
            if rank.ended_at is None:
                rank.ended_at = _time_of_exit(rank.probe, seen_at=at)
            rank.oom = code == -signal.SIGKILL and self._poll_oom_kills()

    def _poll_oom_kills(self) -> bool:
        """Read the kernel's count of OOM kills, and return whether it has risen lately.

        The kernel counts a kill at once, but a large process then takes a long time to exit.
        """
        now = self.loop.now()
        kills = oom_kills()
        if kills > self._oom_kills:
            self._oom_kills = kills
            self._last_oom_kill_at = now
        return now - self._last_oom_kill_at < timings.DEATH_FOLLOWS_KILL

    def refresh(self) -> None:
        """Bring the roster up to date with what the probes have reported."""
        if self.discovers:
            self._discover_ranks()
        for rank in self.started:
            self._follow_training_process(rank)
        for pid, rank in self.found.items():
            if rank.code is None and rank.probe:
                self._check_for_exit(pid, rank.probe)
        self._poll_oom_kills()  # so that each kill is dated when it happens
        self.probes.forget_disconnected(except_for={rank.pid for rank in self.known})
        self._retired &= self.probes.by_pid.keys()

    def _check_for_exit(self, pid: int, probe: Probe) -> None:
        """Record the exit of a found rank, if it has exited.

        We cannot wait for a process that is not our child. So its exit code comes from its parent's
        probe, or from /proc while it is a zombie.
        """
        if pid in self.probes.reaped:
            reported_code, reaped_at = self.probes.reaped[pid]
            self.record_exit(pid, reported_code, reaped_at)
        elif not probe.is_connected and not is_alive(pid):
            stat = procfs.stat(pid)
            code = os.waitstatus_to_exitcode(stat.exit_status) if stat.status == "Z" else None
            self.record_exit(pid, code, self.loop.now())

    def _follow_training_process(self, rank: LocalRank) -> None:
        """Have a started rank follow the process that trains, which may be below a wrapper."""
        top_probe = self.probes.by_pid.get(rank.top)
        if top_probe and (top_probe.join or self.discovers):
            # The top process has joined a group itself, or any ranks below it are found separately.
            rank.own_group = ()
            rank.own_endpoint = ""
            rank.follow(top_probe)
            return
        below = [probe for probe in self.probes.below(rank.top) if not self._is_a_helper(probe)]
        _note_own_group(rank, below)
        if probe := _choose_training_process(rank, top_probe, below):
            rank.follow(probe)

    def follow_unprobed_pythons(self) -> None:
        """Take a wrapper script's first Python for its rank, although it has not imported torch.

        Call this before sending a signal. A shell does not pass it on, and that Python must get
        the signal and the time to act on it.
        """
        if self.found:
            return
        for rank in self.started:
            if not rank.probe and rank.pid == rank.top and not procfs.is_python(rank.top):
                pythons = (pid for pid in descendants(rank.top) if procfs.is_python(pid))
                rank.pid = next(pythons, rank.top)

    def _probes_above(self, probe: Probe) -> list[Probe]:
        """Return the probes of a process's ancestors, nearest first."""
        return [self.probes.by_pid[pid] for pid in probe.ancestors if pid in self.probes.by_pid]

    def _is_a_helper(self, probe: Probe) -> bool:
        """Return whether a process is below one that has joined a group, as a checkpointer is."""
        return any(ancestor.join for ancestor in self._probes_above(probe))

    def _discover_ranks(self) -> None:
        """Update `found`, by working out for each process whether it is a rank, and which."""
        probes = list(self.probes.by_pid.values())
        if not self.starts.is_any_launcher and not any(map(_has_joined_or_was_spawned, probes)):
            return  # So far this is a plain script.
        for probe in probes:
            number = None if probe.pid in self._retired else self._rank_number_of(probe)
            if number is not None:
                if probe.pid not in self.found:
                    self._add_found_rank(probe, number)
                self.found[probe.pid].number = number
                self.found[probe.pid].follow(probe)
            elif probe.pid in self.found and probe.is_connected and not probe.join:
                self._retire([self.found[probe.pid]])  # Its parent has turned out to be the rank.

    def _add_found_rank(self, probe: Probe, number: int) -> None:
        """Add a process to `found`, and retire the ranks that it replaces."""
        ended = [rank for rank in self.found.values() if not rank.is_alive]
        if any(rank.number == number for rank in ended):
            self._retire(ended)  # The number is being reused, so this is a new trial or a restart.

        # A Python wrapper that a launcher has started has its rank's variables too, and so it has
        # been taken for that rank until now.
        ranks_above = [self.found[pid] for pid in probe.ancestors if pid in self.found]
        wrappers = [
            rank
            for rank in ranks_above
            if rank.number == number and rank.probe and not rank.probe.join
        ]
        self._retire(wrappers)

        self.found[probe.pid] = LocalRank(number, probe.pid)
        # If this is the process that we started and it has exited already, copy that exit over.
        for rank in self.started:
            if rank.top == probe.pid and rank.ended_at is not None:
                self.record_exit(rank.top, rank.code, rank.ended_at)

    def _retire(self, ranks: list[LocalRank]) -> None:
        """Take ranks out of `found` for good."""
        for rank in ranks:
            del self.found[rank.pid]
            self._retired.add(rank.pid)

    def _rank_number_of(self, probe: Probe) -> int | None:
        """Return the rank that a process is, or is about to become. None if it is not a rank."""
        above = self._probes_above(probe)
        join_above = first(ancestor.join for ancestor in above)  # of the nearest that has one
        if probe.join:
            # A rank's helper may join a group of its own, which does not make it a rank.
            is_a_helper = (
                join_above
                and not join_above.has_failed
                and join_above.endpoint != probe.join.endpoint
            )
            return None if is_a_helper else probe.join.rank

        # The process has not called init_process_group, so we go by how it was started.
        if not probe.ancestors:
            return None  # It is the process that we started.
        ancestors_below_top = probe.ancestors[:-1]
        if any(pid in self.found for pid in ancestors_below_top):
            return None  # It is a worker of a found rank.
        if probe.spawned_as is not None:
            first_rank = self._first_rank_of_siblings(probe)
            if first_rank is None and join_above:
                return None  # A rank has spawned it, and none of its siblings has joined a group.
            return (first_rank or 0) + probe.spawned_as
        if above and above[0].greeting.variables == probe.greeting.variables:
            return None  # It has only inherited its rank variables.
        return _rank_from_variables(probe, join_above)

    def _first_rank_of_siblings(self, probe: Probe) -> int | None:
        """Return the rank of index 0 in this process's mp.spawn, once a sibling has joined."""
        for other in self.probes.by_pid.values():
            is_sibling = other.ancestors == probe.ancestors and other.is_connected
            if is_sibling and other.join and other.spawned_as is not None:
                return other.join.rank - other.spawned_as
        return None

    def other_nodes(self) -> tuple[str, str, int] | None:
        """Return what is needed to link to other nodes, if the found ranks have peers elsewhere.

        That is their endpoint, torchrun's restart count ("" if there is none), and the number of
        the first rank on this node.
        """
        if not self.found:
            return None
        rank = first(rank for rank in self.live or self.ranks if rank.probe)
        if not rank or not rank.probe:
            return None
        probe = rank.probe

        variables = probe.greeting.variables
        local_rank = int_from_env(probe, "LOCAL_RANK")
        if "LOCAL_WORLD_SIZE" in variables and local_rank is not None:
            # A launcher such as torchrun has given the ranks the whole layout.
            if variables.get("WORLD_SIZE") == variables["LOCAL_WORLD_SIZE"]:
                return None
            endpoint = f"{variables.get('MASTER_ADDR')}:{variables.get('MASTER_PORT')}"
            restarts = str(variables.get("TORCHELASTIC_RESTART_COUNT", ""))
            return endpoint, restarts, rank.number - local_rank

        if probe.join and probe.join.world > len(self.found):
            _, port = clean(probe.join.endpoint)
            if port:
                # mp.spawn's first child may not have been found yet, but its rank can be inferred.
                first_rank = min(found.number for found in self.found.values())
                if probe.spawned_as is not None:
                    first_rank = min(first_rank, max(0, probe.join.rank - probe.spawned_as))
                return probe.join.endpoint, "", first_rank
        return None

    def has_found_a_whole_group(self) -> bool:
        """Return whether every member of the found ranks' group is here, and none is elsewhere."""
        ranks = self.found.values()
        worlds = [rank.probe.join.world for rank in ranks if rank.probe and rank.probe.join]
        return bool(worlds) and all(0 < world <= len(ranks) for world in worlds)


def _choose_training_process(
    rank: LocalRank, top_probe: Probe | None, below: list[Probe]
) -> Probe | None:
    """Return the probe of the process that is most likely to do a started rank's training.

    `top_probe` is that of the rank's top process, if it has one, and `below` has those of its
    descendants, oldest first. The choices follow in order of preference.
    """
    connected = [probe for probe in (top_probe, *below) if probe and probe.is_connected]

    # 1. A live process that has called init_process_group.
    for probe in connected:
        if probe.join:
            return probe

    # 2. Any live Python. An orphan counts only while the followed process is alive: if that is a
    # wrapper, the orphan may be doing the work. Once it has gone, its orphans are mere leftovers.
    for probe in connected:
        if is_alive(rank.pid) or all(is_alive(pid) for pid in probe.ancestors):
            return probe

    # 3. The newest process that had called init_process_group before it exited.
    for probe in reversed(below):
        if probe.join:
            return probe

    # 4. The process that is followed already, or else the top one.
    return rank.probe or top_probe


def _note_own_group(rank: LocalRank, below: list[Probe]) -> None:
    """Record the group that processes below a started rank have joined, if any.

    `own_group` is set only if the rank has started several ranks of its own, as by mp.spawn.
    """
    joins = [probe.join for probe in below if probe.join]
    if not joins:
        return
    rank.own_endpoint = joins[-1].endpoint
    connected = [probe for probe in below if probe.is_connected]
    rank.own_ranks = tuple(probe.join.rank for probe in connected if probe.join)
    members = [probe for probe in connected if _has_joined_or_was_spawned(probe)]
    if len(members) > 1 and not rank.own_group:
        rank.own_group = joins[0].stack


def _has_joined_or_was_spawned(probe: Probe) -> bool:
    """Return whether a process has called init_process_group, or was started by mp.spawn."""
    return probe.join is not None or probe.spawned_as is not None


def _rank_from_variables(probe: Probe, join_above: Join | None) -> int | None:
    """Return the rank that a process's variables give it, or None if they do not make it one.

    `join_above` is the init_process_group of its nearest ancestor that has called that.
    """
    rank = int_from_env(probe, "RANK")
    if rank is not None:
        is_ancestors_rank = join_above and join_above.rank == rank
        return None if is_ancestors_rank else rank
    # Under Lightning, a node's first rank starts the others, and gives them only a LOCAL_RANK.
    local_rank = int_from_env(probe, "LOCAL_RANK")
    if join_above and local_rank:
        return join_above.rank + local_rank
    return None


def _time_of_exit(probe: Probe | None, seen_at: float) -> float:
    """Return when a process exited: when its probe disconnected, if that was just before."""
    closed_at = probe.channel.closed_at if probe else 0
    if closed_at and seen_at - closed_at < timings.EXIT_FOLLOWS_CLOSE:
        return closed_at
    return seen_at


def int_from_env(probe: Probe | None, variable: str) -> int | None:
    """Return the number in a variable that a process was started with, or None if there is none."""
    if not probe:
        return None
    text = str(probe.greeting.variables.get(variable))
    return int(text) if re.fullmatch("[0-9]{1,9}", text) else None
