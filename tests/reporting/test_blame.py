"""Who is blamed for a failure, and which jobs are refused, from data."""

import dumps
import pytest
from support.histories import (
    GUARDED,
    at,
    ending,
    evidence,
    gone,
    group,
    idle,
    rank,
    recorded,
    replay,
    waits,
)
from support.stuck_jobs import PEER_ERROR, with_condition

from safelaunch.explain import failures, hosts
from safelaunch.model import Call, Error, Join, Shape
from safelaunch.model.states import LOST, WORKING, Phase
from safelaunch.report.summary import summarise


def essence(verdict):
    return verdict.cause, verdict.culprits, verdict.where and verdict.where.line


def test_a_deadlock_that_is_left_to_its_timeout_is_the_cause_if_the_script_dies_of_that():
    stuck = evidence(with_condition(waits(1, "barrier", timeout=20)))
    died = evidence([gone(n, 1, 20, "RuntimeError: Timed out waiting 20000ms") for n in range(3)])
    verdict = replay((20, stuck), (5, died))[-1][2]
    assert (verdict.outcome, *essence(verdict)) == ("failed", "collective-mismatch", (1,), 10)
    working = evidence([rank(n, WORKING) for n in range(3)])
    assert replay((20, stuck), (60, working), (5, died))[-1][2].cause == "rank-crashed"


@pytest.mark.parametrize(
    ("waited", "worked", "code", "culprit"),
    [
        pytest.param(58, 0, -6, 1, id="its timeout ran out"),
        pytest.param(20, 0, -6, 0, id="long before its timeout"),
        pytest.param(58, 60, -6, 0, id="long after the wait was over"),
        pytest.param(70, 0, -11, 1, id="it crashed while torch aborted it"),
        pytest.param(58, 0, -11, 0, id="it crashed before its time was up"),
        pytest.param(70, 0, -9, 0, id="it was killed from outside"),
    ],
)
def test_a_busy_peer_is_blamed_for_an_abort_only_near_the_timeout(waited, worked, code, culprit):
    busy = rank(1, WORKING, world=2)
    phases = [(waited, evidence([waits(0, "all_reduce", world=2, timeout=60), busy]))]
    phases += [(worked, evidence([rank(0, WORKING, world=2), busy]))]
    phases += [(10, evidence([gone(0, code, left_at=waited + worked, world=2), busy]))]
    _, action, verdict = replay(*phases)[-1]
    assert (action, verdict.cause, verdict.culprits) == ("end", "rank-crashed", (culprit,))


def test_only_a_trainer_that_is_used_can_have_the_wrong_shape_and_warn_covers_it():
    def having(**more):
        shape = Shape("Trainer", 1, 1, environment="TorchElasticEnvironment", **more)
        return evidence([rank(n, WORKING, 2, shape=shape) for n in range(2)])

    assert replay((9, having())) == []
    for kill, action in ((True, "end"), (False, "warn")):
        (decision,) = replay((9, having(is_used=True)), may_end=kill)
        assert (decision[1], decision[2].cause) == (action, "wrong-shape")


@pytest.mark.parametrize(
    ("ports", "second_numbers", "is_refused"),
    [((7, 7), (0, 1), True), ((7, 8), (0, 1), False), ((7, 7), (2, 3), False)],
)
def test_groups_of_their_own_are_refused_only_if_they_collide(ports, second_numbers, is_refused):
    own = [
        {"own_group": at(3), "own_endpoint": f"localhost:{port}", "own_ranks": numbers}
        for port, numbers in zip(ports, ((0, 1), second_numbers))
    ]
    assert bool(ending([rank(n, WORKING, 2, **own[n]) for n in range(2)])) is is_refused


def test_of_two_ranks_the_one_behind_a_rank_test_is_blamed_and_else_both():
    other = waits(0, "all_reduce", world=2)
    assert ending([other, waits(1, "barrier", world=2, stack=at(11, "", GUARDED))])[1].culprits == (
        1,
    )
    assert ending([other, waits(1, "barrier", world=2)])[1].culprits == (0, 1)


@pytest.mark.parametrize(
    ("ranks", "cause", "culprits", "code"),
    [
        ([gone(0, 1, 1, PEER_ERROR), gone(1, 3, 2, "KeyError: x")], "rank-crashed", (1,), 3),
        ([gone(0, 1, 1, PEER_ERROR), gone(1, -9, 1.2)], "rank-crashed", (1,), 137),
        ([gone(0, 1, 1, PEER_ERROR), gone(1, 0, 0.9), gone(2, -15, 1.2)], "rank-left", (1,), 1),
        ([gone(0, 1, 1, PEER_ERROR), rank(1, LOST)], "node-lost", (1,), 1),
        ([gone(0, -6, 1, inside="all_reduce"), idle(1)], "rank-blocked", (1,), 134),
        (
            [
                gone(0, 1, 1, PEER_ERROR),
                idle(1, phase=Phase.EXITING, error=Error("SystemExit", "", code=5)),
            ],
            "rank-crashed",
            (1,),
            5,
        ),
        (
            [gone(0, 2, 2), gone(1, 1, 1, "ConnectionResetError: Connection reset by peer")],
            "rank-crashed",
            (1,),
            1,
        ),
    ],
)
def test_blame_goes_to_the_origin(ranks, cause, culprits, code):
    when, verdict = ending(ranks)
    assert (verdict.outcome, verdict.cause, verdict.culprits, verdict.exit_code) == (
        "failed",
        cause,
        culprits,
        code,
    )
    assert when <= 3


def test_sigkill_is_out_of_memory_only_with_evidence():
    def summary(one):
        return summarise(ending([one])[1], evidence([one]))

    assert "memory" not in summary(gone(0, -9))
    assert "memory ran out" in summary(gone(0, -9, out_of_memory=True))


def test_a_failure_that_the_scripts_launcher_may_mend_is_left_to_it():
    seen = evidence(with_condition(gone(1, 1)))._replace(failure_ends_job=False)
    assert replay((29, seen)) == []


def test_a_trainer_alone_gets_a_warning_but_not_beside_a_group_or_under_another_launcher():
    alone = Shape("Trainer", 1, 1, distributed=False, trains_alone=True)
    ranks = [rank(n, WORKING, shape=alone, join=None) for n in range(2)]

    def actions(ranks, **launch):
        job = evidence(ranks)
        return [each[1] for each in replay((9, job._replace(launch=job.launch._replace(**launch))))]

    assert actions(ranks) == ["warn"]
    assert actions(ranks, ours=False) == []
    assert actions([ranks[0], rank(1, WORKING, shape=alone, join=Join(2))]) == []


def test_a_fault_that_strikes_every_host_at_once_blames_none():
    def blamed(*faulty):
        ranks = [
            gone(n, 1, 20, "RuntimeError: CUDA error: uncorrectable ECC error") for n in faulty
        ]
        ranks += [rank(n, WORKING) for n in range(2) if n not in faulty]
        seen = evidence([each._replace(host=f"n{each.number}") for each in ranks])
        return hosts.with_hosts(failures.explain(seen), seen).hosts

    assert (blamed(1), blamed(0, 1)) == (("n1",), ())


@pytest.mark.parametrize(
    ("before", "prepared_for", "action"), [(5, 1, "end"), (5, 25, "warn"), (200, 1, "warn")]
)
def test_a_job_is_refused_only_before_any_work_could_be_lost(before, prepared_for, action):
    too_wide = Shape("Trainer", 3, 1, is_used=True, prepared_for=prepared_for)
    phases = [
        (seconds, evidence([rank(n, WORKING, shape=shape, join=None) for n in range(2)]))
        for seconds, shape in ((before, None), (9, too_wide))
    ]
    assert [each[1] for each in replay(*phases)] == [action]


def dump(group, members, issued, finished):
    """Of a rank whose calls on one group are pending, from the one after `finished` on."""
    entries = [
        {
            "record_id": number,
            "pg_id": 0,
            "process_group": [group, ""],
            "collective_seq_id": number,
            "profiling_name": "nccl:all_reduce",
            "time_created_ns": number,
            "retired": False,
            "is_p2p": False,
        }
        for number in range(finished + 1, issued + 1)
    ]
    status = {"0": {"last_enqueued_collective": issued}}
    return {"pg_config": {group: {"ranks": str(members)}}, "pg_status": status, "entries": entries}


@pytest.mark.parametrize(
    ("counts", "cause", "culprits"),
    [
        pytest.param([(9, 7), (7, 4), (9, 7)], "transport-stuck", (1,), id="a GPU has stopped"),
        pytest.param([(9, 7), (9, 7), (9, 7)], "transport-stuck", (), id="all wait alike"),
        pytest.param([(9, 7), (7, 7), (9, 7)], "rank-blocked", (1,), id="one has not come"),
    ],
)
def test_blame_from_the_recorders_alone(counts, cause, culprits):
    verdict, _ = dumps.verdict_on([dump("0", [0, 1, 2], *each) for each in counts])
    assert (verdict.cause, verdict.culprits) == (cause, culprits)


def test_of_several_idle_ranks_the_one_that_a_call_lacks_is_blamed():
    pair = group("1", range(2), 5)
    waiter = waits(
        0, "all_reduce", record=recorded(Call("gloo", "1", 5, "all_reduce"), groups=[pair])
    )
    awaited = idle(1, record=recorded(groups=[group("1", range(2), 4)]))
    assert ending([waiter, awaited, idle(2)], stall=60)[1].culprits == (1,)
