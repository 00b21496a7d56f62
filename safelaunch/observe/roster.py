"""Which of the job's processes are ranks: those that we started, or those that they started."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterable
from math import inf

from ..base import procfs, timings
from ..base.addresses import clean
from ..base.iterables import first
from ..base.launch import Starts
from ..base.procfs import descendants, is_alive, oom_kills
from ..judge.outcomes import first_failure
from ..model import Gpu, GpuReading, Stack
from ..model.torch_calls import is_launcher_stack
from ..process.children import of_the_job
from .activity import Activity
from .probes import Probe, Probes, ProbeState
from .profile import Profile

Tops = Iterable[tuple[int, int]]  # the rank and the pid of each process that we started


class LocalRank:
    def __init__(self, number: int, top: int) -> None:
        self.number = number
        self.top = top  # the process that was started as this rank; a shell script, perhaps
        self.pid = top  # the one that trains
        self.probe: Probe | None = None
        self.code: int | None = None
        self.ended_at: float | None = None
        self.oom = False  # the kernel killed it for memory
        self.own_group: Stack = ()
        self.own_endpoint = ""
        self.own_ranks: tuple[int, ...] = ()
        self.gpu = Gpu.UNSEEN
        self.gpus: list[GpuReading] = []  # the last on which NVML has listed it
        self.resident = 0  # bytes of memory, when it was last sampled
        self.seen: tuple[str, ...] | None = None  # once it has failed
        self.activity = Activity()
        self.profile = Profile()

    @property
    def probe_state(self) -> ProbeState:
        return self.probe or ProbeState()

    @property
    def gpu_works(self) -> bool:
        return self.gpu is Gpu.WORKS

    @property
    def is_alive(self) -> bool:
        return self.ended_at is None or (self.pid != self.top and is_alive(self.pid))

    @property
    def root(self) -> int:
        """The highest of its processes that is still there."""
        return self.top if self.ended_at is None else self.pid

    def follow(self, probe: Probe) -> None:
        if probe.pid != self.pid:
            self.activity = Activity()
            self.profile = Profile()
        self.pid = probe.pid
        self.probe = probe


class Roster:
    def __init__(self, probes: Probes, tops: Tops, discovers: bool, starts: Starts) -> None:
        self.probes = probes
        self.loop = probes.loop
        self.discovers = discovers
        self.starts = starts
        self.started = [LocalRank(number, pid) for number, pid in tops]  # by us
        self.found: dict[int, LocalRank] = {}  # below the one process that we started, by pid
        self._oom_kills = oom_kills()
        self._oom_at = -inf
        self._retired: set[int] = set()

    @property
    def ranks(self) -> list[LocalRank]:
        found = sorted(self.found.values(), key=lambda rank: rank.number)
        if not found:
            return self.started
        top = self.started[0]
        live = [rank for rank in found if rank.is_alive]
        if top.is_alive:  # Between two groups of its own making, a script is the one to watch.
            return found if live or self.starts.is_any_launcher else self.started
        long_ago = (top.ended_at or 0) - timings.PARENT_FOLLOWS
        follows_a_rank = any(rank.code and (rank.ended_at or 0) > long_ago for rank in found)
        return [top, *live] if top.code and not follows_a_rank else found

    @property
    def live(self) -> list[LocalRank]:
        return [rank for rank in self.ranks if rank.is_alive]

    @property
    def code(self) -> int:
        return first_failure((rank.ended_at or 0, rank.code or 0) for rank in self.started)

    @property
    def has_ranks_below_top(self) -> bool:
        """Whether the process that we started has started ranks of its own."""
        return any(pid != self.started[0].top for pid in self.found)

    def is_scripts_child(self, rank: LocalRank) -> bool:
        """Return whether the script, which is itself a rank, has started this other rank."""
        script = self.started[0].top
        return script in self.found and rank.top != script

    def has_spare_process(self) -> bool:
        """Return whether the job has a process that is neither a rank nor a rank's ancestor."""
        ranks = {rank.pid for rank in self.ranks}
        wrappers = {pid for rank in self.ranks if rank.probe for pid in rank.probe.ancestors}
        return bool(set(of_the_job()) - ranks - wrappers)

    def family(self, rank: LocalRank) -> list[int]:
        """Its processes, without any other rank's."""
        others = frozenset(each.top for each in self.ranks if each is not rank)
        return [rank.root, *descendants(rank.root, others)]

    def above_ranks(self) -> list[int]:
        """The job's processes that are above several ranks. One above a single rank wraps it."""
        ranks = {rank.pid: rank.probe for rank in self.ranks}
        above = Counter(pid for probe in ranks.values() if probe for pid in probe.ancestors)
        return [p for p in above if above[p] > 1 and p not in ranks and is_alive(p)]

    def has_driver(self) -> bool:
        """Any of those may replace the ranks, but for the launchers that are known only to wait."""
        probes = map(self.probes.by_pid.get, self.above_ranks())
        return not all(probe and is_launcher_stack(probe.answer.stack) for probe in probes)

    @property
    def known(self) -> list[LocalRank]:
        return [*self.started, *self.found.values()]

    def ended(self, pid: int, code: int | None, at: float) -> None:
        for rank in self.known:
            if rank.top == pid and rank.code is None:
                rank.code = code
                closed = rank.probe.channel.closed_at if rank.probe else 0
                if rank.ended_at is None:
                    just_before = closed and at - closed < timings.EXIT_FOLLOWS_CLOSE
                    rank.ended_at = closed if just_before else at
                rank.oom = code == -9 and self._lacked_memory_lately()

    def _lacked_memory_lately(self) -> bool:
        """The kernel counts a kill at once, and a large process then takes long to die."""
        now = self.loop.now()
        if (kills := oom_kills()) > self._oom_kills:
            self._oom_kills = kills
            self._oom_at = now
        return now - self._oom_at < timings.DEATH_FOLLOWS_KILL

    def refresh(self) -> None:
        if self.discovers:
            self._discover()
        for rank in self.started:
            self._find_its_python(rank)
        for pid, rank in self.found.items():
            if rank.code is None and rank.probe:
                self._check_on(pid, rank.probe)
        self._lacked_memory_lately()
        self.probes.forget_the_dead({rank.pid for rank in self.known})
        self._retired &= self.probes.by_pid.keys()

    def _check_on(self, pid: int, probe: Probe) -> None:
        """A found rank is not our child, so its exit comes from its parent's probe or /proc."""
        if pid in self.probes.reaped:
            self.ended(pid, *self.probes.reaped[pid])
        elif not probe.channel.open and not is_alive(pid):
            stat = procfs.stat(pid)
            code = os.waitstatus_to_exitcode(stat.exit_status) if stat.status == "Z" else None
            self.ended(pid, code, self.loop.now())

    def _find_its_python(self, rank: LocalRank) -> None:
        """What we started may be a wrapper, with the process that trains somewhere below it."""
        own = self.probes.by_pid.get(rank.top)
        if own and (own.join or self.discovers):
            rank.own_group = ()
            rank.own_endpoint = ""
            rank.follow(own)
            return
        below = [probe for probe in self.probes.below(rank.top) if not self._is_a_helper(probe)]
        self._note_own_group(rank, below)
        live = [probe for probe in (own, *below) if probe and probe.channel.open]
        candidates = [probe for probe in live if probe.join]
        if not candidates:
            # Once the followed process has gone, its orphans are only what it has left behind.
            # While a wrapper lives and is followed, an orphan may be the one that does the work.
            candidates = [p for p in live if is_alive(rank.pid) or all(map(is_alive, p.ancestors))]
        if not candidates:
            candidates = [probe for probe in reversed(below) if probe.join]
        if probe := first([*candidates, rank.probe, own]):
            rank.follow(probe)

    def follow_unprobed_pythons(self) -> None:
        """Take a wrapper script's first Python for its rank, although it has not imported torch.

        Call this before sending a signal. A shell does not pass it on, and that Python must get
        the signal and the time to act on it.
        """
        for rank in self.started if not self.found else ():
            if not rank.probe and rank.pid == rank.top and not procfs.is_python(rank.top):
                pythons = (pid for pid in descendants(rank.top) if procfs.is_python(pid))
                rank.pid = next(pythons, rank.top)

    def _is_a_helper(self, probe: Probe) -> bool:
        """Return whether a process is below one that has joined a group, as a checkpointer is."""
        ancestors = map(self.probes.by_pid.get, probe.ancestors)
        return any(ancestor and ancestor.join for ancestor in ancestors)

    def _note_own_group(self, rank: LocalRank, below: list[Probe]) -> None:
        """Record it if a launched rank has started several ranks of its own, as by mp.spawn."""
        joins = [probe.join for probe in below if probe.join]
        if not joins:
            return
        rank.own_endpoint = joins[-1].endpoint
        live = [probe for probe in below if probe.channel.open]
        rank.own_ranks = tuple(probe.join.rank for probe in live if probe.join)
        if sum(bool(probe.join) or probe.spawned_as is not None for probe in live) > 1:
            rank.own_group = rank.own_group or joins[0].stack

    def _discover(self) -> None:
        probes = list(self.probes.by_pid.values())
        has_ranks = self.starts.is_any_launcher or any(
            p.join or p.spawned_as is not None for p in probes
        )
        for probe in probes if has_ranks else ():
            number = None if probe.pid in self._retired else self._number_of(probe)
            if number is not None:
                if probe.pid not in self.found:
                    self._admit(probe, number)
                self.found[probe.pid].number = number
                self.found[probe.pid].follow(probe)
            elif probe.pid in self.found and probe.channel.open and not probe.join:
                self._retire([self.found[probe.pid]])  # Its parent has turned out to be the rank.

    def _admit(self, probe: Probe, number: int) -> None:
        gone = [rank for rank in self.found.values() if not rank.is_alive]
        if any(rank.number == number for rank in gone):  # This is a new trial, or a restart.
            self._retire(gone)
        # A launcher's Python wrapper has its rank's variables too.
        wrappers = [self.found[pid] for pid in probe.ancestors if pid in self.found]
        self._retire(r for r in wrappers if r.number == number and r.probe and not r.probe.join)
        self.found[probe.pid] = LocalRank(number, probe.pid)
        for rank in self.started:
            if rank.top == probe.pid and rank.ended_at is not None:
                self.ended(rank.top, rank.code, rank.ended_at)

    def _retire(self, ranks: Iterable[LocalRank]) -> None:
        for rank in list(ranks):
            self._retired.add(self.found.pop(rank.pid).pid)

    def _number_of(self, probe: Probe) -> int | None:
        """The rank that a process is, or is about to become. None if it is no rank."""
        above = [self.probes.by_pid[pid] for pid in probe.ancestors if pid in self.probes.by_pid]
        parent = first(each.join for each in above)
        if probe.join:  # A rank's helper may have a group of its own, and is no rank for that.
            helps = parent and not parent.has_failed and parent.endpoint != probe.join.endpoint
            return None if helps else probe.join.rank
        if not probe.ancestors or any(pid in self.found for pid in probe.ancestors[:-1]):
            return None  # It is the top process, or a worker of a rank below that.
        if probe.spawned_as is not None:
            shift = self._first_rank_of_siblings(probe)
            return None if shift is None and parent else (shift or 0) + probe.spawned_as
        if above and above[0].greeting.variables == probe.greeting.variables:
            return None  # It has only inherited its variables.
        local_rank = int_from_env(probe, "LOCAL_RANK")
        if (rank := int_from_env(probe, "RANK")) is not None:
            return None if parent and parent.rank == rank else rank
        return parent.rank + local_rank if parent and local_rank else None  # So Lightning does it.

    def _first_rank_of_siblings(self, probe: Probe) -> int | None:
        for other in self.probes.by_pid.values():
            is_sibling = other.ancestors == probe.ancestors and other.channel.open
            if is_sibling and other.join and other.spawned_as is not None:
                return other.join.rank - other.spawned_as
        return None

    def other_nodes(self) -> tuple[str, str, int] | None:
        """If found ranks have peers elsewhere: the endpoint, the restart count, our first rank."""
        live = [rank for rank in self.live or self.ranks if rank.probe] if self.found else []
        if not live or not (probe := live[0].probe):
            return None
        variables = probe.greeting.variables
        local_rank = int_from_env(probe, "LOCAL_RANK")
        if "LOCAL_WORLD_SIZE" in variables and local_rank is not None:
            if variables.get("WORLD_SIZE") == variables["LOCAL_WORLD_SIZE"]:
                return None
            endpoint = f"{variables.get('MASTER_ADDR')}:{variables.get('MASTER_PORT')}"
            restarts = str(variables.get("TORCHELASTIC_RESTART_COUNT", ""))
            return endpoint, restarts, live[0].number - local_rank
        if probe.join and probe.join.world > len(self.found) and clean(probe.join.endpoint)[1]:
            return probe.join.endpoint, "", min(rank.number for rank in self.found.values())
        return None


def int_from_env(probe: Probe | None, variable: str) -> int | None:
    """A number that the process's launcher gave it."""
    text = str(probe and probe.greeting.variables.get(variable))
    return int(text) if re.fullmatch("[0-9]{1,9}", text) else None
