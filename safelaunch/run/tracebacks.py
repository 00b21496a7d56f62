"""Decides which ranks print their tracebacks, so that one that many ranks share appears once.

Before a process prints an uncaught exception, its probe (the code inside it that answers the
supervisor) sends the text and waits for a yes or a no. report.txt keeps every rank's error either
way. Under our own srun, the leader (the supervisor that decides for the job) chooses for all nodes.

The roster lists which of this supervisor's processes are ranks. An uplink is a peer's connection to
the leader. The watcher samples, signals and ends the processes that this supervisor has started.
"""

import hashlib

from ..base import timings
from ..base.launch import StartedBy
from ..explain import failures
from ..link.messages import Claim
from ..observe.probes import NO, YES, Probe
from ..observe.roster import LocalRank
from .cluster import ClusterView

# torchrun's own exceptions, which only say that a rank has failed or that it was told to stop.
_TORCHRUN_ERRORS = ("ChildFailedError", "SignalException")
_SRUN_REDIRECT_FLAGS = ("-o", "-e", "--output", "--error")
_SRUN_REDIRECT_VARIABLES = ("SLURM_STDOUTMODE", "SLURM_STDERRMODE")


class Tracebacks:
    """Answers the probes that ask to print a traceback, for one attempt."""

    def __init__(self, view: ClusterView) -> None:
        watcher = view.watcher
        self._loop = watcher.loop
        self._link = watcher.link
        self._request = watcher.request
        self._roster = watcher.roster
        self._logs = watcher.probes.logs
        self._printed_by: dict[str, int] = {}  # the rank that has printed each text, by its digest

    async def answer(self, probe: Probe, text: str) -> None:
        """Tell a probe whether to print its traceback, waiting up to a tick for the leader.

        Each call is a task of its own. `Probes` owns it, and cancels it on closing.
        """
        probe.channel.send(NO if await self._should_suppress(probe, text) else YES)

    async def _should_suppress(self, probe: Probe, text: str) -> bool:
        """Return whether a traceback would tell the user nothing new.

        That is so for torchrun's own, for a repeat, and for that of a rank which has failed only
        because another has gone. A rank's suppressed text is still handed to its log.
        """
        roster = self._roster
        roster.refresh()
        leaving = probe.phase_record.leaving
        error = leaving.error if leaving else None
        has_ranks_below_a_launcher = roster.found and roster.starts.is_any_launcher
        if has_ranks_below_a_launcher and error and error.type in _TORCHRUN_ERRORS:
            return True
        rank = next((rank for rank in roster.ranks if rank.probe is probe), None)
        if not rank or self._logs.is_hidden(rank.number):
            return False
        data = text.encode(errors="replace")
        is_only_a_consequence = failures.has_lost_its_peer(error) and self._will_be_reported(rank)
        if not is_only_a_consequence:
            digest = hashlib.sha256(data).hexdigest()
            if await self._first_rank_with(digest, rank.number) == rank.number:
                return False
        self._logs.keep(rank.number, data, fallback=None)
        return True

    def _will_be_reported(self, rank: LocalRank) -> bool:
        """Return whether this rank's failure is certain to end a group, and so to get a report.

        A script that has started the rank may go on after it fails, and then no report follows.
        """
        roster = self._roster
        join = rank.probe_state.join
        is_in_a_group = bool(join and join.world > 1)
        is_started_by_us = not roster.found or rank.top == roster.started[0].top
        return is_in_a_group and (is_started_by_us or roster.starts.is_any_launcher)

    async def _first_rank_with(self, digest: str, asking_rank: int) -> int:
        """Return the first rank that has asked to print this traceback to our standard error.

        If that stream is the leader's too, wait for its answer. Without one, the rank prints.
        """
        uplink = self._link.uplink
        if uplink and uplink.is_linked and self._shares_the_leaders_stderr():
            uplink.send_to_leader(Claim(digest, asking_rank))
            await self._loop.wait_for(lambda: digest in uplink.claims, timings.TICK)
            return uplink.claims.get(digest, asking_rank)
        return self._printed_by.setdefault(digest, asking_rank)

    def _shares_the_leaders_stderr(self) -> bool:
        """Return whether our standard error is known to go to the same place as the leader's.

        Our own srun gathers all output, unless it is told to redirect it. Any other launcher may
        give each supervisor a file of its own.
        """
        request = self._request
        has_flag = any(word.startswith(_SRUN_REDIRECT_FLAGS) for word in request.settings.srun_args)
        has_variable = any(name in request.environ for name in _SRUN_REDIRECT_VARIABLES)
        return request.plan.started_by is StartedBy.OUR_SRUN and not (has_flag or has_variable)
