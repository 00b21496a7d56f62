"""Sample this supervisor's ranks, and turn what is known of them into evidence.

A supervisor is one safelaunch process that watches ranks. At each tick, its watcher
(watchers/local.py) calls `Observer.sample` and then `Observer.state`. For a report or for
`safelaunch status` it calls `Observer.describe`, which adds details.

A sample has three sources: the probe (safelaunch's code inside each rank), /proc and NVML. What has
been learnt about a rank so far is kept in its `LocalRank` (roster.py). This module condenses that
into a `model.Rank`, which is immutable and can be sent to the supervisor that decides for the job.

A rank's profile is the record of how it spends its time, from which the job's pace is worked out.
An inspection is the detailed reading of a rank (its variables, threads and past calls) that is made
only for a report.
"""

from __future__ import annotations

import time
from functools import partial

from ..base import addresses, debug_log, timings
from ..base.errors import Refusal
from ..base.iterables import first
from ..judge import roles
from ..judge.life import Sample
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
    Stack,
    Wait,
)
from ..model.stacks import debugger_of, innermost_user_frame, user_frame_as_stack
from ..model.states import GONE, WAITING, WORKING, Phase
from ..model.torch_calls import AGENT
from ..rendezvous.network import obstacle
from . import failure_checks, inspection_source, phases, probe_source
from .gpu_source import GpuSource
from .lost_probes import LostProbes
from .probes import ASK_PROGRESS, Probe
from .proc_source import ProcSource
from .roster import LocalRank, Roster, int_from_env


class Observer:
    """Samples the ranks of one supervisor, for one attempt (one start of the ranks)."""

    def __init__(
        self, roster: Roster, gpus: GpuSource, host: str, run_id: str, agent_endpoint: str
    ) -> None:
        self.loop = roster.loop
        self.roster = roster
        self.probes = roster.probes
        self.host = host
        self.agent_endpoint = agent_endpoint  # where our torchrun meets the others, if we run one
        self.gpus = gpus
        self.lost_probes = LostProbes(roster)
        self._run_id = run_id
        self._began_at = time.time()  # on the wall clock, to be compared with a file's time
        self._proc = ProcSource(roster, agent_endpoint)
        self._sampled_at = self.probes.opened_at  # when the latest sample began
        self._most_collectives = 0  # the most that any rank has issued
        # For each endpoint: why our last test connection to it failed, and when to try again.
        self._obstacles: dict[str, Obstacle | None] = {}
        self._next_dial_at: dict[str, float] = {}

    async def sample(self) -> None:
        """Take a sample of each live rank from all sources, unless the last one is too recent."""
        if self.loop.now() - self._sampled_at < timings.SHORTEST_SAMPLE:
            return
        self._sampled_at = self.loop.now()
        live = self.roster.live
        await probe_source.poll(self.roster, live)
        readings = await self._proc.read(live)
        if self.gpus.visible or any(rank.probe_state.uses_nccl for rank in live):
            await self.gpus.poll(live)
        # A process that looks idle may be waiting for a job that it has submitted, whose ranks we
        # cannot see.
        submits_jobs = any(probe.submits_jobs for probe in self.probes.by_pid.values())
        for rank, reading in zip(live, readings):
            sample = reading.sample._replace(
                now=self.loop.now(),
                gpu_works=rank.gpu_works,
                is_hidden=reading.sample.is_hidden or submits_jobs,
            )
            self._record_sample(rank, sample, reading.status, reading.wait)
        await probe_source.read_recorders(self.roster, live)

    def _record_sample(self, rank: LocalRank, sample: Sample, status: str, wait: Wait) -> None:
        """Update a rank's activity and profile from a sample, and log any change of state."""
        probe = rank.probe_state
        summary_before = rank.activity.summary
        rank.activity.update(sample, status, wait, probe)
        if rank.activity.summary != summary_before:
            frame = innermost_user_frame(probe.stack or ())
            place = f", at {frame.file}:{frame.line}" if frame else ""
            debug_log.log("rank %d: %s%s", rank.number, rank.activity.summary, place)
        self._most_collectives = max(self._most_collectives, sum(probe.answer.sequences))
        rank.profile.add_step(sample.now, probe.step)
        if probe.join:
            rank.profile.add(probe.profile_sample(sample.now, status))

    async def state(self, code: int | None) -> NodeState:
        """Return the evidence on this supervisor's ranks, as of the latest sample.

        `code` is the exit code of what we started, or None while that still runs.
        """
        roster = self.roster
        local_ranks = roster.ranks
        if any(rank.code for rank in local_ranks):
            await self.gpus.read()  # A fault of a GPU may explain the failure.
        ranks = [await self._evidence_of(rank, in_detail=False) for rank in local_ranks]
        all_work = {rank.state for rank in ranks} == {WORKING}

        # If something below us has started the ranks, their variables show how it was set up.
        a_probe = first(rank.probe for rank in local_ranks) if roster.found else None
        if roster.starts.is_any_launcher:
            world = int_from_env(a_probe, "WORLD_SIZE") or 0
            # A launcher that makes no restarts ends all its ranks when one of them fails.
            may_survive_a_failure = bool(int_from_env(a_probe, "TORCHELASTIC_MAX_RESTARTS"))
        else:
            world = 0
            may_survive_a_failure = True  # A script may do anything.

        sample_seconds = self.loop.now() - self._sampled_at if code is None else 0.0
        return NodeState(
            ranks=tuple(ranks),
            code=code,
            busy=self._proc.others_work or any(rank.condition.is_busy for rank in ranks),
            collectives=0 if all_work else self._count_collectives(local_ranks),
            needs_peers=any(
                roles.needs_peers(rank.condition, len(local_ranks), bool(roster.found))
                for rank in ranks
            ),
            has_saved=self.probes.has_saved,
            has_resumed=self.probes.has_resumed,
            # The script's own launcher may outlive or replace a failed rank.
            script_decides=may_survive_a_failure and roster.has_ranks_below_top and not code,
            others_work=self._proc.others_work,
            # A driver is a process above the ranks that may replace them, as a sweep does.
            has_driver=not all_work and roster.has_driver(),
            world=world,
            lag=sample_seconds if sample_seconds > timings.TICK else 0.0,
        )

    def _count_collectives(self, ranks: list[LocalRank]) -> int:
        """Return the most collectives that any rank has issued, by its samples or as it left."""
        most = self._most_collectives
        for rank in ranks:
            if leaving := rank.probe_state.leaving:
                most = max(most, sum(leaving.sequences))
        return most

    def never_started(self, number: int, fault: Refusal) -> NodeState:
        """Return the state of a node that could not start its ranks, as one failed rank.

        The refusal then reaches whoever decides for the job in the same way as any other failure.
        """
        condition = Condition(GONE, code=fault.code, error=Error(type="", text=str(fault)))
        return NodeState(ranks=(Rank(number, condition, self.host, left_at=0),), code=fault.code)

    async def describe(self, request: DetailRequest) -> tuple[Rank, ...]:
        """Return the ranks as last sampled, with the details that are not taken every second."""
        await self.gpus.read()
        ranks = []
        for local in self.roster.ranks:
            rank = await self._evidence_of(local, in_detail=True)
            gpu = self.gpus.state_of(local) if local.is_alive else Gpu.UNSEEN
            rank = rank.with_condition(gpu=gpu)
            ranks.append(inspection_source.with_lines(rank, local.probe_state.line_log, request))
        return tuple(await inspection_source.with_inspections(self.probes, ranks, request))

    async def _evidence_of(self, rank: LocalRank, in_detail: bool) -> Rank:
        """Return the evidence on one rank.

        Unless `in_detail`, a working rank's stack, pending calls and step are left out. Its
        evidence then stays constant, so that a healthy job's supervisors send each other little.
        """
        probe = rank.probe_state
        leaving = probe.leaving
        condition = self._basic_condition(rank)
        gpu_fault = self.gpus.fault_of(rank)
        record = Record(groups=leaving.groups if leaving else ())
        is_detailed = in_detail or rank.activity.state != WORKING or not rank.is_alive
        if not rank.is_alive:
            condition = _with_exit(condition, rank)
        elif is_detailed:
            condition = _with_latest_sample(condition, rank)
            if probe.record.groups:
                record = probe.record

        has_failed = condition.code or (condition.error and leaving)
        if not has_failed:
            rank.failure_findings = None
        elif rank.failure_findings is None:
            rank.failure_findings = await self._check_failure(rank, condition.error)
        failure = Failure(
            out_of_memory=rank.oom and not rank.is_alive,
            failed_on_our_flag=probe.failed_on_our_flag,
            seen=rank.failure_findings or (),
            gpu_fault=gpu_fault,
        )
        condition = condition._replace(failure=failure)

        evidence = _with_times(Rank(rank.number, condition, self.host, rank.pid, record), rank)
        if not is_detailed:
            return evidence
        return evidence._replace(step=probe.step, steps_per_second=rank.profile.steps_per_second)

    def _basic_condition(self, rank: LocalRank) -> Condition:
        """Return the part of a rank's condition that does not change while the rank works."""
        probe = rank.probe_state
        return Condition(
            state=rank.activity.state,
            phase=probe.phase,
            counts_calls=probe.counts_calls,
            join=self._join_of(rank),
            is_scripts_child=self.roster.is_scripts_child(rank),
            left_from=_left_from(rank),
            error=phases.fatal_error(probe.phase_record, probe.answer),
            uses_nccl=probe.uses_nccl,
            setup=self._setup_of(rank),
        )

    def _setup_of(self, rank: LocalRank) -> Setup:
        """Return how the rank's script has set itself up."""
        probe = rank.probe_state
        has_met_others = bool(probe.join or probe.uses_rpc or rank.own_endpoint)
        has_left_group_unused = bool(probe.leaving and probe.leaving.has_called_nothing)
        shape = probe.shape
        if shape:
            shape = shape._replace(stack=user_frame_as_stack(shape.stack))
        return Setup(
            is_alone=rank.probe is not None and (not has_met_others or has_left_group_unused),
            shape=shape,
            own_group=rank.own_group,
            own_endpoint=rank.own_endpoint,
            own_ranks=rank.own_ranks,
            has_no_probe=rank.probe is None and self.lost_probes.is_lost,
        )

    async def _check_failure(self, rank: LocalRank, error: Error | None) -> tuple[str, ...]:
        """Return sentences on why a rank has failed, from checks of the host and from its log."""
        await self.gpus.read()
        logs = self.probes.logs
        last_output = b" ".join(line.strip() for line in logs.last_lines(rank.number))
        log_tail = logs.tail_of(rank.number)
        check = partial(failure_checks.findings, self.roster, rank, error, self._run_id, log_tail)
        findings = await self.loop.within(timings.SOURCE_ANSWERS, check) or ()
        has_error_message = bool(error and error.text)
        has_abort_message = any(failure_checks.ABORTED in finding for finding in findings)
        if last_output and not has_error_message and not has_abort_message:
            return (*findings, f"its output ends with: {last_output.decode(errors='replace')}")
        return findings

    def _join_of(self, rank: LocalRank) -> Join | None:
        """Return the rank's rendezvous as evidence, or None if it has begun none.

        The fields that differ from rank to rank are cleared, so that like ranks compare equal.
        """
        join = rank.probe_state.join
        if not join:
            if rank.activity.inside != AGENT or not rank.is_alive:
                return None
            # This process is torchrun, which waits for the other nodes before it starts any rank.
            join = Join(world=0, endpoint=self.agent_endpoint, done=False, rank=rank.number)
        return join._replace(
            rank=0,
            began=0,
            file_written_at=0,
            has_old_file=0 < join.file_written_at < self._began_at - timings.CLOCKS_DIFFER,
            offset=join.rank - rank.number,
            stack=() if join.done and rank.activity.state == WORKING else join.stack,
            obstacle=None if join.done else self._check_endpoint(join.endpoint, rank),
            has_spare_process=not join.done and self.roster.has_spare_process(),
        )

    def _check_endpoint(self, endpoint: str, rank: LocalRank) -> Obstacle | None:
        """Return why a rank that waits in a rendezvous cannot connect, as far as is known.

        Once the rank has waited for a while, we try to connect to the endpoint ourselves, now and
        then, in the background. The result is that of the last try that has finished.
        """
        now = self.loop.now()
        if rank.activity.state != WAITING:
            return None
        has_waited_long_enough = now >= rank.activity.last_working_at + timings.DIAL_AFTER
        if has_waited_long_enough and now >= self._next_dial_at.get(endpoint, 0):
            self._next_dial_at[endpoint] = now + timings.DIAL_EVERY
            self.loop.start(self._dial(endpoint), owner=self)
        return self._obstacles.get(endpoint)

    async def _dial(self, endpoint: str) -> None:
        """Try to connect to the endpoint, if it is a host and port, and record the outcome."""
        host, port = addresses.clean(endpoint)
        if host and port:
            self._obstacles[endpoint] = await self.loop.in_thread(lambda: obstacle(host, port))

    def close(self) -> None:
        """Cancel the background tasks, and stop reading the GPUs."""
        self.loop.cancel_tasks_of(self)
        self.gpus.close()

    async def is_being_debugged(self) -> bool:
        """Return whether any rank is in a debugger or the REPL, by asking the probes now.

        If one is, a Ctrl-C is meant for its prompt and must not stop the job.
        """
        old_answers = {rank.probe: rank.probe.answer for rank in self.roster.live if rank.probe}
        for probe in old_answers:
            probe.ask(ASK_PROGRESS)

        def answered() -> list[Probe]:
            return [probe for probe, old in old_answers.items() if probe.answer is not old]

        await self.loop.wait_for(
            lambda: len(answered()) == len(old_answers), timings.DEBUGGER_ANSWERS
        )
        stacks = [probe.answer.stack for probe in answered() if not probe.leaving]
        # At Python's own prompt no frame is running, so the stack is empty.
        return any(not stack or debugger_of(stack) for stack in stacks)


def _left_from(rank: LocalRank) -> Stack:
    """Return where the rank began to exit, or where it was last seen if it ended without notice."""
    probe = rank.probe
    if not probe:
        return ()
    if probe.leaving:
        return probe.leaving.stack
    has_exited_with_an_error = rank.code is not None and rank.code > 0
    if not probe.is_connected and not has_exited_with_an_error:
        return probe.answer.stack
    return ()


def _with_times(evidence: Rank, rank: LocalRank) -> Rank:
    """Return the evidence with the times at which the rank was last active, and when it left."""
    activity = rank.activity
    left_at = rank.probe_state.phase_record.left_at
    if not rank.is_alive:
        ended_at = rank.ended_at or 0
        return evidence._replace(
            last_alive_at=ended_at, last_working_at=0.0, left_at=min(left_at, ended_at)
        )
    return evidence._replace(
        last_alive_at=activity.last_alive_at,
        last_working_at=activity.last_working_at,
        last_progress_at=activity.last_progress_at,
        last_collective_at=activity.last_collective_at,
        left_at=left_at,
    )


def _with_latest_sample(condition: Condition, rank: LocalRank) -> Condition:
    """Return a live rank's condition with what the latest sample shows, such as its stack."""
    probe = rank.probe_state
    activity = rank.activity
    # If the probe has not answered in this sample, its older stack is not used, since the rank may
    # long have left that line. But a rank that is still joining is where it began to join.
    join_stack = probe.join.stack if probe.join and condition.phase is Phase.JOINING else ()
    return condition._replace(
        stack=probe.stack or join_stack,
        fresh=probe.stack is not None or bool(join_stack),
        inside=activity.inside,  # the distributed call that it waits in, if any
        wait=activity.shown_wait,
        helped=activity.signs.is_helped,  # Its other threads or processes work, or its GPU does.
        uninterruptible=activity.is_uninterruptible,
        is_attended=activity.is_attended,  # A person or a debugger can make it continue.
        gpu=rank.gpu,
        details=Details(
            handling=probe.answer.handling if probe.stack else None,
            main_is_idle=activity.state == WORKING and activity.main_is_idle,
            worker=probe.busy_worker_stack,
        ),
    )


def _with_exit(condition: Condition, rank: LocalRank) -> Condition:
    """Return the condition of a rank that has exited, with its exit code and error."""
    probe = rank.probe_state
    code = rank.code
    error = condition.error
    if code is None and error and probe.leaving:
        # A parent that has no probe has reaped the rank, so its real exit code is not known.
        code = probe.leaving.code or 1
    # After a CUDA error, NCCL's watchdog aborts the rank. The exception says more than the stack of
    # that abort, so faulthandler's dump is used only if there is no exception.
    has_raised = error and error.type != "SystemExit"
    if code and probe.dumped_stack and not has_raised:
        error = Error(
            type="", text="", stack=probe.dumped_stack, is_elsewhere=probe.crashed_elsewhere
        )
    is_a_plain_exit = error and error.type == "SystemExit" and not error.text
    if not code or is_a_plain_exit:
        error = None
    return condition._replace(state=GONE, code=code, error=error, inside=rank.activity.inside)
