"""This supervisor's ranks, as evidence. It samples them, and puts together what is known."""

from __future__ import annotations

import time
from functools import partial

from ..base import addresses, debug_log, timings
from ..base.errors import Refusal
from ..base.iterables import first
from ..judge import roles
from ..model import (
    Condition,
    DetailRequest,
    Details,
    Error,
    Failure,
    Gpu,
    Join,
    NodeState,
    Obstacle,
    Rank,
    Record,
    Setup,
)
from ..model.stacks import debugger_of, frames_after_fork, innermost_user_frame, user_frame_as_stack
from ..model.states import GONE, STOPPED, WAITING, WORKING, Phase
from ..model.torch_calls import AGENT
from ..rendezvous.network import obstacle
from . import failure_checks, inspection_source, phases, probe_source
from .gpu_source import GpuSource
from .lost_probes import LostProbes
from .probes import ASK_PROGRESS, Probe
from .proc_source import ProcSource
from .roster import LocalRank, Roster, int_from_env


class Observer:
    def __init__(
        self, roster: Roster, gpus: GpuSource, host: str, run_id: str, agent_endpoint: str
    ) -> None:
        self.loop, self.roster, self.host = roster.loop, roster, host
        self.agent_endpoint = agent_endpoint  # where our torchrun meets the others
        self.gpus = gpus
        self.lost_probes = LostProbes(roster)
        self._run_id = run_id
        self._began_at = time.time()
        self._proc = ProcSource(roster, agent_endpoint)
        self._sampled_at = roster.probes.opened_at
        self._collectives = 0  # the most that any rank has issued
        self._obstacles: dict[str, Obstacle | None] = {}  # by endpoint
        self._dial_at: dict[str, float] = {}

    async def sample(self) -> None:
        if self.loop.now() - self._sampled_at < timings.SHORTEST_SAMPLE:
            return
        self._sampled_at = self.loop.now()
        live = self.roster.live
        await probe_source.poll(self.roster, live)
        readings = await self._proc.read(live)
        if self.gpus.visible or any(rank.probe_state.uses_nccl for rank in live):
            await self.gpus.poll(live)
        # A process that waits quietly may have started another job, whose ranks we cannot see.
        submits_jobs = any(probe.submits_jobs for probe in self.roster.probes.by_pid.values())
        for rank, (sample, status, wait) in zip(live, readings):
            sample = sample._replace(
                now=self.loop.now(),
                gpu_works=rank.gpu_works,
                is_hidden=sample.is_hidden or submits_jobs,
            )
            probe = rank.probe_state
            before = rank.activity.summary
            rank.activity.update(sample, status, wait, probe)
            if rank.activity.summary != before:
                line = innermost_user_frame(probe.stack or ())
                place = f", at {line.file}:{line.line}" if line else ""
                debug_log.log("rank %d: %s%s", rank.number, rank.activity.summary, place)
            self._collectives = max(self._collectives, sum(probe.answer.sequences))
            rank.profile.add_step(sample.now, probe.step)
            if probe.join:
                rank.profile.add(probe.profile_sample(sample.now, status))
        await probe_source.read_recorders(self.roster, live)

    async def state(self, code: int | None) -> NodeState:
        roster = self.roster
        local = roster.ranks
        if any(rank.code for rank in local):
            await self.gpus.read()
        ranks = [await self._assess(rank, in_detail=False) for rank in local]
        counts = [
            sum(leaving.sequences)
            for rank in local
            if (leaving := rank.probe_state.phase_record.leaving)
        ]
        all_work = {rank.state for rank in ranks} == {WORKING}
        probe = first(rank.probe for rank in local) if roster.found else None
        # A launcher that makes no restarts ends its ranks when one fails. A script may do anything.
        may_go_on = (
            bool(int_from_env(probe, "TORCHELASTIC_MAX_RESTARTS"))
            or not roster.starts.is_any_launcher
        )
        took = self.loop.now() - self._sampled_at if code is None else 0.0
        return NodeState(
            ranks=tuple(ranks),
            code=code,
            busy=self._proc.others_work or any(rank.condition.is_busy for rank in ranks),
            collectives=0 if all_work else max([self._collectives, *counts]),
            needs_peers=any(
                roles.needs_peers(r.condition, len(local), bool(roster.found)) for r in ranks
            ),
            has_saved=roster.probes.has_saved,
            has_resumed=roster.probes.has_resumed,
            script_decides=may_go_on and roster.has_ranks_below_top and not code,
            others_work=self._proc.others_work,
            has_driver=not all_work and roster.has_driver(),
            world=(roster.starts.is_any_launcher and int_from_env(probe, "WORLD_SIZE")) or 0,
            lag=took if took > timings.TICK else 0.0,
        )

    def never_started(self, number: int, fault: Refusal) -> NodeState:
        condition = Condition(GONE, code=fault.code, error=Error("", str(fault)))
        return NodeState((Rank(number, condition, self.host, left_at=0),), fault.code)

    async def describe(self, inquiry: DetailRequest) -> tuple[Rank, ...]:
        """Return the ranks as last sampled, with the details that are not taken every second."""
        await self.gpus.read()
        local = self.roster.ranks
        ranks = []
        for each in local:
            rank = await self._assess(each, in_detail=True)
            rank = rank.with_condition(
                gpu=self.gpus.state_of(each) if each.is_alive else Gpu.UNSEEN
            )
            ranks.append(inspection_source.with_lines(rank, each.probe_state.line_log, inquiry))
        return tuple(await inspection_source.add(self.roster.probes, ranks, inquiry))

    async def _assess(self, rank: LocalRank, in_detail: bool) -> Rank:
        """Unless `in_detail`, a working rank's evidence is constant, which keeps the link quiet."""
        probe = rank.probe_state
        activity = rank.activity
        life = probe.phase_record
        answer = probe.answer
        was_killed = rank.probe and not rank.probe.channel.open and (rank.code or -1) < 0
        leaving = life.leaving
        condition = Condition(
            state=activity.state,
            phase=life.phase,
            counts_calls=probe.counts_calls,
            join=self._join(rank),
            is_scripts_child=self.roster.is_scripts_child(rank),
            left_from=leaving.stack if leaving else answer.stack if was_killed else (),
            error=phases.dying_of(life, answer),
            uses_nccl=probe.uses_nccl,
            setup=self._setup_of(rank),
        )
        gpu_fault = self.gpus.fault_of(rank)
        record = Record(groups=leaving.groups if leaving else ())
        is_detailed = in_detail or activity.state != WORKING or not rank.is_alive
        if not rank.is_alive:
            condition = _as_gone(condition, rank)
        elif is_detailed:
            condition = _as_it_stands(condition, rank)
            record = probe.record if probe.record.groups else record
        if not (condition.code or (condition.error and leaving)):
            rank.seen = None
        elif rank.seen is None:
            rank.seen = await self._look_around(rank, condition.error)
        failure = Failure(
            out_of_memory=rank.oom and not rank.is_alive,
            failed_on_our_flag=probe.failed_on_our_flag,
            seen=rank.seen or (),
            gpu_fault=gpu_fault,
        )
        condition = condition._replace(failure=failure)
        found = _with_times(Rank(rank.number, condition, self.host, rank.pid, record), rank)
        if not is_detailed:
            return found
        return found._replace(step=probe.step, steps_per_second=rank.profile.steps_per_second)

    def _setup_of(self, rank: LocalRank) -> Setup:
        probe = rank.probe_state
        leaving = probe.phase_record.leaving
        has_met = probe.join or probe.uses_rpc or rank.own_endpoint
        return Setup(
            is_alone=bool(rank.probe and (not has_met or (leaving and leaving.has_called_nothing))),
            shape=probe.shape
            and probe.shape._replace(stack=user_frame_as_stack(probe.shape.stack)),
            own_group=rank.own_group,
            own_endpoint=rank.own_endpoint,
            own_ranks=rank.own_ranks,
            has_no_probe=not rank.probe and self.lost_probes.is_lost,
        )

    async def _look_around(self, rank: LocalRank, error: Error | None) -> tuple[str, ...]:
        await self.gpus.read()
        logs = self.roster.probes.logs
        said = b" ".join(map(bytes.strip, logs.last_lines(rank.number)))
        output = logs.tail_of(rank.number)
        look = partial(failure_checks.look, self.roster, rank, error, self._run_id, output)
        found = await self.loop.within(timings.SOURCE_ANSWERS, look) or ()
        is_explained = (error and error.text) or any(
            failure_checks.ABORTED in each for each in found
        )
        if said and not is_explained:
            return (*found, f"its output ends with: {said.decode(errors='replace')}")
        return found

    def _join(self, rank: LocalRank) -> Join | None:
        join = rank.probe_state.join
        if not join:
            if rank.activity.inside != AGENT or not rank.is_alive:
                return None
            join = Join(0, self.agent_endpoint, done=False, rank=rank.number)
        return join._replace(
            rank=0,
            began=0,
            file_written_at=0,
            has_old_file=0 < join.file_written_at < self._began_at - timings.CLOCKS_DIFFER,
            offset=join.rank - rank.number,
            stack=() if join.done and rank.activity.state == WORKING else join.stack,
            obstacle=None if join.done else self._obstacle(join.endpoint, rank),
            has_spare_process=not join.done and self.roster.has_spare_process(),
        )

    def _obstacle(self, endpoint: str, rank: LocalRank) -> Obstacle | None:
        """For a rank that has waited a while in a rendezvous, we dial its address ourselves."""
        activity = rank.activity
        now = self.loop.now()
        if activity.state != WAITING:
            return None
        if now >= max(
            activity.last_working_at + timings.DIAL_AFTER, self._dial_at.get(endpoint, 0)
        ):
            self._dial_at[endpoint] = now + timings.DIAL_EVERY
            self.loop.start(self._dial(endpoint), owner=self)
        return self._obstacles.get(endpoint)

    async def _dial(self, endpoint: str) -> None:
        host, port = addresses.clean(endpoint)
        if host and port:
            self._obstacles[endpoint] = await self.loop.in_thread(lambda: obstacle(host, port))

    def close(self) -> None:
        self.loop.cancel_tasks_of(self)
        self.gpus.close()

    async def is_being_debugged(self) -> bool:
        """Or at Python's own prompt, where no frame is running."""
        before = {rank.probe: rank.probe.answer for rank in self.roster.live if rank.probe}
        for probe in before:
            probe.ask(ASK_PROGRESS)

        def answered() -> list[Probe]:
            return [probe for probe, answer in before.items() if probe.answer is not answer]

        await self.loop.wait_for(lambda: len(answered()) == len(before), timings.DEBUGGER_ANSWERS)
        found = [probe.answer.stack for probe in answered() if not probe.phase_record.leaving]
        return any(not stack or debugger_of(stack) for stack in found)


def _with_times(found: Rank, rank: LocalRank) -> Rank:
    activity = rank.activity
    left_at = rank.probe_state.phase_record.left_at
    if not rank.is_alive:
        ended_at = rank.ended_at or 0
        return found._replace(
            last_alive_at=ended_at, last_working_at=0.0, left_at=min(left_at, ended_at)
        )
    return found._replace(
        last_alive_at=activity.last_alive_at,
        last_working_at=activity.last_working_at,
        last_progress_at=activity.last_progress_at,
        last_collective_at=activity.last_collective_at,
        left_at=left_at,
    )


def _as_it_stands(condition: Condition, rank: LocalRank) -> Condition:
    probe = rank.probe_state
    activity = rank.activity
    joins_at = probe.join.stack if probe.join and condition.phase is Phase.JOINING else ()
    return condition._replace(
        stack=probe.stack or joins_at,  # An old answer may be from a line that it has long left.
        fresh=probe.stack is not None or bool(joins_at),
        inside=activity.inside,
        wait=activity.shown_wait,
        helped=activity.signs.is_helped,
        uninterruptible=activity.state == STOPPED and activity.status != "T",
        is_attended=activity.is_attended,
        gpu=rank.gpu,
        details=Details(
            handling=probe.answer.handling if probe.stack else None,
            main_is_idle=activity.state == WORKING and activity.main_is_idle,
            worker=frames_after_fork(probe.worker.answer.stack) if probe.worker else (),
        ),
    )


def _as_gone(condition: Condition, rank: LocalRank) -> Condition:
    probe, code, error = rank.probe_state, rank.code, condition.error
    if (
        code is None and error and probe.phase_record.leaving
    ):  # A process with no probe has reaped it.
        code = probe.phase_record.leaving.code or 1
    # After a CUDA error, NCCL's watchdog aborts the rank. The error says more than that abort.
    has_raised = error and error.type != "SystemExit"
    if code and probe.dumped and not has_raised:
        error = Error("", "", probe.dumped, is_elsewhere=probe.crashed_elsewhere)
    if not code or (error and error.type == "SystemExit" and not error.text):
        error = None
    return condition._replace(state=GONE, code=code, error=error, inside=rank.activity.inside)
