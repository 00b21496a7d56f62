"""Success, interruption, shared fate, restarts and a rank's phases, from data."""

import math
import signal

import pytest
from support.histories import at, condition_of, evidence, gone, idle, rank

from safelaunch.base.launch import Starts
from safelaunch.explain import enrich
from safelaunch.explain.source import Source
from safelaunch.judge import outcomes, roles
from safelaunch.judge.leftover_timer import LeftoverTimer
from safelaunch.judge.life import Usage
from safelaunch.model import Error, Frame, Join, Launch, NodeState, Shape
from safelaunch.model.states import GONE, LOST, UNKNOWN, WORKING, LinkState, Phase, Role
from safelaunch.model.verdict import Detail, Verdict
from safelaunch.observe import phases
from safelaunch.observe.messages import Answer, Leaving
from safelaunch.observe.phases import PhaseRecord
from safelaunch.plan.commands import SRUN_FAILED
from safelaunch.plan.plan import Plan
from safelaunch.plan.restarts import Attempt, is_futile, may_restart
from safelaunch.process import signals
from safelaunch.process.signals import (
    DIRECTLY,
    NO_COPY_FOLLOWS,
    SENT_BY_SLURM,
    VIA_GUARD,
    VIA_LEADER,
    Arrival,
    Arrivals,
)

LIVE = evidence([rank(0, WORKING), idle(1)])


@pytest.mark.parametrize(
    ("exits", "code"),
    [([(1, 0), (2, 0)], 0), ([(3, 1), (1, 0), (2, 7)], 7), ([(1, -9), (2, 1)], 137), ([], 0)],
)
def test_the_first_failure_gives_the_code(exits, code):
    assert outcomes.first_failure(exits) == code


@pytest.mark.parametrize(
    ("code", "other", "number", "wanted"),
    [
        (0, gone(1), 0, ("succeeded", None, 0)),
        (3, gone(1), 0, ("failed", None, 3)),
        (3, rank(1, LOST), 0, ("failed", "node-lost", 3)),
        (0, rank(1, LOST), 0, ("failed", "node-lost", 1)),
        (0, gone(1), 15, ("interrupted", None, 143)),
    ],
)
def test_a_job_that_ends_by_itself(code, other, number, wanted):
    verdict = outcomes.finished(code, evidence([gone(0), other]), number)
    assert (verdict.outcome, verdict.cause, verdict.exit_code) == wanted


@pytest.mark.parametrize(("parents", "code"), [(9, 9), (1, 23), (143, 23), (0, 23), (None, 23)])
def test_a_parent_may_choose_the_code_of_its_ranks_failure(parents, code):
    failed = Verdict("rank-crashed", outcome="failed", exit_code=23)
    assert outcomes.with_parents_code(failed, evidence([gone(0, 23)]), parents).exit_code == code
    assert outcomes.with_parents_code(Verdict(), evidence([gone(0, 23)]), parents).exit_code == 124


def interrupted(works_until=0, over_at=math.inf, insists_at=math.inf):
    interruption = outcomes.Interruption(signal.SIGTERM, grace=30, now=0)
    for now in range(1000):
        facts = now <= works_until, now >= over_at, now >= insists_at
        if verdict := interruption.consider(LIVE._replace(now=now), *facts):
            assert (verdict.outcome, verdict.exit_code) == ("interrupted", 143)
            return now, verdict.detail
    return None


def test_after_a_signal_ranks_are_killed_only_once_none_has_worked_for_the_grace():
    assert interrupted() == (30, Detail.GRACE_SPENT)
    assert interrupted(works_until=500) == (530, Detail.GRACE_SPENT)
    assert interrupted(works_until=math.inf) is None
    assert interrupted(over_at=4) == (4, None)
    assert interrupted(works_until=500, insists_at=7) == (7, Detail.SECOND_CTRL_C)


@pytest.mark.parametrize(
    ("link", "is_one_job", "seconds", "role"),
    [
        (LinkState.NO_LEADER, False, 0, Role.LEADER),
        (LinkState.DIALLING, True, 1, Role.DIALLING),
        (LinkState.DIALLING, True, 3, Role.INDEPENDENT),
        (LinkState.LINKED, False, 3, Role.INDEPENDENT),
        (LinkState.LINKED, True, 0, Role.FOLLOWER),
        (LinkState.DROPPED, True, 3, Role.CUT_OFF),
        (LinkState.DROPPED, False, 3, Role.INDEPENDENT),
        (LinkState.TOLD_TO_END, True, 3, Role.FOLLOWER),
        (LinkState.TOLD_TO_END, False, 3, Role.INDEPENDENT),
        (LinkState.LEADER_DEGRADED, True, 3, Role.DEGRADED),
    ],
)
def test_roles(link, is_one_job, seconds, role):
    assert roles.role_of(link, is_one_job, seconds) is role


@pytest.mark.parametrize(
    ("facts", "shared"),
    [
        ({}, False),
        ({"shape": Shape("Trainer", 1, 1, distributed=False)}, False),
        ({"shape": Shape("Trainer", 2, 1)}, True),
        ({"join": Join(2, done=False)}, True),
        ({"join": Join(1)}, False),
    ],
)
def test_a_fate_is_shared_from_the_first_sign_of_a_group_that_spans_copies(facts, shared):
    assert roles.needs_peers(condition_of(WORKING, **facts), local_ranks=1) is shared


@pytest.mark.parametrize(
    ("code", "silence", "is_degraded", "state", "fresh"),
    [
        (None, 1, False, WORKING, True),
        (None, 4, False, WORKING, False),
        (None, 7, False, LOST, False),
        (None, math.inf, True, UNKNOWN, False),
        (0, math.inf, False, WORKING, True),
    ],
)
def test_a_peers_word_fades(code, silence, is_degraded, state, fresh):
    told = NodeState((rank(0, WORKING), gone(1)), code)
    live, dead = roles.adjusted_for_silence(told, silence, is_degraded).ranks
    assert (live.state, live.condition.fresh, dead.state) == (state, fresh, GONE)


@pytest.mark.parametrize(("silence", "lag"), [(1, 2), (4, 6), (7, 0)])
def test_evidence_lags_by_the_slowest_sample_and_the_silence_since(silence, lag):
    theirs = roles.adjusted_for_silence(NodeState((idle(1),), lag=2), silence, False)
    assert roles.combine(0, [NodeState((idle(0),)), theirs], Launch(), Role.LEADER).lag == lag


def test_evidence_is_combined_and_a_node_that_is_cut_off_counts_the_rest_as_lost():
    ours, theirs = NodeState((idle(2),)), NodeState((idle(0),), world=3, script_decides=True)
    both = roles.combine(0, [ours, theirs], Launch(), Role.LEADER)
    assert ([r.number for r in both.ranks], both.launch.world) == ([0, 2], 3)
    alone = roles.combine(0, [ours], Launch(), Role.CUT_OFF)
    assert [each.state for each in alone.ranks] == [LOST, LOST, "idle"]
    assert alone.failure_ends_job and not both.failure_ends_job


def crash(line, collectives=5, saved=False):
    verdict = Verdict("rank-crashed", where=at(line)[0], outcome="failed", exit_code=1)
    return Attempt(verdict, collectives, saved)


@pytest.mark.parametrize(
    ("attempts", "again"),
    [
        ([crash(1)], True),
        ([Attempt(Verdict("rank-blocked"), 0)], True),
        ([crash(1), crash(2)], True),
        ([crash(1), crash(1)], False),
        ([crash(1), crash(1, collectives=6)], True),
        ([crash(1), crash(1, saved=True)], True),
        ([crash(1), crash(2), crash(3)], False),
        ([Attempt(Verdict("wrong-shape", outcome="refused"), 0)], False),
        ([Attempt(Verdict(outcome="interrupted"), 0)], False),
        ([Attempt(Verdict(outcome="failed", exit_code=SRUN_FAILED), 0)], False),
    ],
)
def test_whether_to_restart(attempts, again):
    plan = Plan(Starts.RANKS, "", attempt=len(attempts) - 1, restarts=2)
    assert (may_restart(plan, attempts[-1].verdict) and not is_futile(attempts)) is again


def joins(state):
    return Join(2, "n1:1", done=state == "done", has_failed=state == "failed", stack=at(3))


def leaves(how, line, code=None, error=None):
    return Leaving(how, 0, code, at(line), error, sequences=(5,))


def test_a_ranks_phases():
    moves = [
        (lambda _: phases.after_join(joins("joining")), Phase.JOINING),
        (lambda _: phases.after_join(joins("failed")), Phase.STARTED),
        (lambda _: phases.after_join(joins("done")), Phase.JOINED),
        (lambda life: phases.after_leaving(life, leaves("exit", 7, 2), 1), Phase.EXITING),
        (lambda life: phases.after_answer(life, Answer(0, (), (5,))), Phase.EXITING),
        (lambda life: phases.after_answer(life, Answer(1, (), (6,))), Phase.JOINED),
        (lambda life: phases.after_leaving(life, leaves("destroy", 8), 2), Phase.LEFT_GROUP),
        (lambda life: phases.after_leaving(life, leaves("atexit", 9), 3), Phase.EXITING),
    ]
    life = PhaseRecord()
    for move, phase in moves:
        life = move(life)
        assert life.phase is phase
    assert (life.left_at, life.leaving.stack) == (2, at(8))


def test_a_rank_that_is_back_in_its_script_has_caught_its_exit():
    life = phases.after_leaving(PhaseRecord(), leaves("exit", 7, 2), 1)
    back = Answer(1, at(9), (5,))
    assert phases.after_answer(life, back).phase is Phase.STARTED
    assert phases.after_answer(life, back._replace(stack=at(9)[:1])).phase is Phase.EXITING


@pytest.mark.parametrize(
    ("functions", "phase"),
    [
        ("spawn_main", Phase.EXITING),
        ("_bootstrap _main spawn_main", Phase.EXITING),
        ("_flush_std_streams _bootstrap _main spawn_main", Phase.EXITING),
        ("train run _bootstrap _main spawn_main", Phase.STARTED),
    ],
)
def test_a_spawned_rank_keeps_its_error_while_multiprocessing_cleans_up(functions, phase):
    files = {"spawn_main": "spawn", "_main": "spawn", "_flush_std_streams": "util"}
    stack = [
        Frame(f"/usr/lib/python3.12/multiprocessing/{files.get(name, 'process')}.py", 1, name)
        for name in functions.split()
    ]
    life = phases.after_leaving(PhaseRecord(), leaves("exit", 7, 1), 1)
    answer = Answer(1, (*stack, Frame("<string>", 1, "<module>")), (5,))
    assert phases.after_answer(life, answer).phase is phase


@pytest.mark.parametrize(
    ("issued", "counts", "has_finished"),
    [
        (1, {}, True),
        (1, {"side_calls": 1}, False),
        (2, {"side_calls": 1}, True),
        (0, {"finished": 1}, True),
    ],
)
def test_only_the_main_threads_collectives_advance_a_rank(issued, counts, has_finished):
    answer = Answer(0, at(5), (5 + issued,), **counts)
    assert phases.has_finished_collective(answer, Answer(0, at(5), (5,))) is has_finished


@pytest.mark.parametrize(
    ("facts_at", "wanted"),
    [
        (lambda t: (Usage(), False), 5),
        (lambda t: (Usage(cpu=t), False), 300),
        (lambda t: (Usage(written=40 * t), False), 5),
        (lambda t: (Usage(written=40 * t), True), None),
        (lambda t: (Usage(written=1e6 * t), False), None),
        (lambda t: (Usage(written=1e6 * min(t, 700)), False), 705),
    ],
    ids=["idle", "computes", "trickles", "saves slowly", "saves", "has sent"],
)
def test_how_long_what_the_script_left_is_waited_for(facts_at, wanted):
    patience = LeftoverTimer(0, grace=5, stall=300)
    assert next((t for t in range(1000) if patience.is_spent(t, *facts_at(t))), None) == wanted


def explained_while_handling(error, tmp_path, clause, **more):
    """Return the condition of a rank that is inside `clause` with that error in hand."""
    text = f"try:\n    train()\n{clause}:\n    close()\n"
    stack = (Frame(str(tmp_path / "train.py"), 4, "<module>"),)
    seen = evidence([idle(0, stack=stack, handling=error, **more)])
    return enrich.with_source(seen, Source({stack[0].file: text})).ranks[0].condition


@pytest.mark.parametrize(("clause", "phase"), [("finally", "exiting"), ("except", "joined")])
def test_a_rank_that_handles_its_exit_is_exiting_only_where_it_cleans_up(tmp_path, clause, phase):
    leaving = Error("SystemExit", "2")
    condition = explained_while_handling(leaving, tmp_path, clause, phase=Phase.EXITING)
    assert condition.phase.value == phase


@pytest.mark.parametrize(("clause", "dying"), [("finally", True), ("except OSError", False)])
def test_an_error_that_a_rank_handles_is_fatal_only_where_it_cleans_up(tmp_path, clause, dying):
    condition = explained_while_handling(Error("OSError", "x"), tmp_path, clause)
    assert bool(condition.error) is dying


@pytest.mark.parametrize(
    ("heard", "wanted"),
    [
        ({0: [VIA_GUARD]}, [Arrival(15, signals.NOBODY)]),
        ({0: [VIA_GUARD], 0.1: [DIRECTLY]}, [Arrival(15, signals.OUR_GROUP)]),
        ({0: [DIRECTLY], 0.5: [VIA_GUARD, SENT_BY_SLURM]}, [Arrival(15, signals.EVERYBODY)]),
        ({0: [VIA_GUARD], 2: [VIA_GUARD]}, [Arrival(15, signals.NOBODY)] * 2),
        (
            {0: [VIA_GUARD, DIRECTLY, SENT_BY_SLURM], 1: [VIA_LEADER]},
            [Arrival(15, signals.EVERYBODY)],
        ),
        (
            {0: [VIA_GUARD], 1: [VIA_LEADER, NO_COPY_FOLLOWS]},
            [Arrival(15, signals.NOBODY), Arrival(15, signals.NOBODY, from_leader=True)],
        ),
    ],
    ids=["kill", "killpg", "Slurm", "twice", "the leader's echo", "the leader's own"],
)
def test_each_signal_is_passed_on_once(heard, wanted):
    arrivals, taken = Arrivals(), []
    for now in (tenth / 10 for tenth in range(50)):
        for source in heard.get(now, ()):
            arrivals.hear(15, source, now)
        taken += arrivals.take(now)
    assert taken == wanted
