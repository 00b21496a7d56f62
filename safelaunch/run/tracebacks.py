"""Which rank prints a traceback that several have. report.txt keeps every rank's error."""

import hashlib

from ..base import timings
from ..base.launch import StartedBy
from ..explain import failures
from ..link.messages import Claim
from ..observe.probes import NO, YES, Probe
from ..observe.roster import LocalRank
from .cluster import ClusterView

# torchrun's own tracebacks, which only say that a rank has failed or that it was told to stop.
_OF_TORCHRUN = ("ChildFailedError", "SignalException")


class Tracebacks:
    def __init__(self, view: ClusterView) -> None:
        self.view, self.roster, self.link = view, view.watcher.roster, view.link
        self._first: dict[str, int] = {}  # the rank that has printed each, by its digest

    async def answer(self, probe: Probe, text: str) -> None:
        probe.channel.send(NO if await self._is_needless(probe, text) else YES)

    async def _is_needless(self, probe: Probe, text: str) -> bool:
        roster = self.roster
        logs = roster.probes.logs
        roster.refresh()
        error = probe.phase_record.leaving and probe.phase_record.leaving.error
        if roster.found and roster.starts.is_any_launcher and error and error.type in _OF_TORCHRUN:
            return True
        rank = next((rank for rank in roster.ranks if rank.probe is probe), None)
        if not rank or logs.is_hidden(rank.number):
            return False
        data = text.encode(errors="replace")
        if not (failures.has_lost_its_peer(error) and self._will_be_reported(rank)):
            key = hashlib.sha256(data).hexdigest()
            if await self._first_with(key, rank.number) == rank.number:
                return False
        logs.keep(rank.number, data, fallback=None)
        return True

    def _will_be_reported(self, rank: LocalRank) -> bool:
        """Return whether this rank's failure is certain to end a group, and so to get a report.

        A script that has started the rank may go on after it fails, and then no report follows.
        """
        join = rank.probe_state.join
        is_top = not self.roster.found or rank.top == self.roster.started[0].top
        return bool(join and join.world > 1) and (is_top or self.roster.starts.is_any_launcher)

    async def _first_with(self, key: str, number: int) -> int:
        """Return the first rank that has asked to print this traceback to our standard error."""
        uplink = self.link.uplink
        if uplink and uplink.is_linked and self._shares_the_leaders_stderr():
            uplink.say(Claim(key, number))
            await self.view.loop.wait_for(lambda: key in uplink.claims, timings.TICK)
            return uplink.claims.get(key, number)
        return self._first.setdefault(key, number)

    def _shares_the_leaders_stderr(self) -> bool:
        """Our own srun gathers all output. Any other launcher may give each task a file."""
        request = self.view.watcher.request
        redirects = ("-o", "-e", "--output", "--error")
        is_redirected = any(word.startswith(redirects) for word in request.settings.srun_args)
        is_redirected |= bool({"SLURM_STDOUTMODE", "SLURM_STDERRMODE"} & request.environ.keys())
        return request.plan.started_by is StartedBy.OUR_SRUN and not is_redirected
