"""The three sentences: what is ended within seconds, what is explained, and when a limit is up."""

import math

import pytest
from support.histories import (
    at,
    ending,
    evidence,
    gone,
    group,
    idle,
    joining,
    rank,
    recorded,
    replay,
    waits,
)
from support.stuck_jobs import CONTRADICTIONS, CYCLES, PEERS, STALLS, with_condition

from safelaunch.model import Call, Join, Record
from safelaunch.model.states import DEBUGGER, LOST, SPINNING, STOPPED, UNKNOWN, WORKING, Phase

ALL_WORK = evidence([rank(n, WORKING) for n in range(3)])
AUTO = 1810.5  # gloo's usual timeout, and the time that torch takes to act on it


def essence(verdict):
    return verdict.cause, verdict.culprits, verdict.where and verdict.where.line


def actions(decisions):
    return [(when, action) for when, action, _ in decisions]


@pytest.mark.parametrize("name", CONTRADICTIONS)
def test_a_contradiction_is_ended_within_seconds_whatever_the_timeout(name):
    ranks, *wanted = CONTRADICTIONS[name]
    when, verdict = ending(ranks, stall=math.inf)
    assert (when, verdict.proven, verdict.exit_code, *essence(verdict)) == (4.5, True, 124, *wanted)


@pytest.mark.parametrize("name", CYCLES)
def test_a_likely_deadlock_is_explained_at_once_and_left_to_the_timeouts(name):
    ranks, *wanted = CYCLES[name]
    decisions = replay((2000, evidence(ranks)))
    assert actions(decisions) == [(5.5, "explain"), (AUTO, "end")]
    assert essence(decisions[0][2]) == tuple(wanted) and not decisions[-1][2].proven


@pytest.mark.parametrize("name", STALLS)
def test_any_other_stall_is_explained_after_30_s_and_ended_at_the_timeout(name):
    ranks, *wanted = STALLS[name]
    decisions = replay((2000, evidence(ranks)))
    assert actions(decisions) == [(30.5, "explain"), (AUTO, "end")]
    assert essence(decisions[-1][2]) == tuple(wanted)


@pytest.mark.parametrize("seconds", [20, 300, 1800, 1900])
@pytest.mark.parametrize("name", ["idle", "lost", "all alike"])
def test_a_value_that_is_typed_means_just_that(name, seconds):
    assert ending(STALLS[name][0], stall=seconds)[0] == seconds + 0.5


def test_auto_is_30_minutes_or_the_longest_timeout_of_a_group():
    def ended_at(ranks, launch=None):
        return replay((3000, evidence(ranks, **launch or {})))[-1][0]

    assert ended_at([idle(0, join=None)], {"world": 0}) == 1800.5
    assert ended_at([idle(0, world=1, join=Join(1, backend="nccl"))]) == 1800.5
    assert ended_at([waits(0, "barrier", world=2, timeout=2500), idle(1, world=2)]) == 2510.5


def test_evidence_can_only_reset_the_clock():
    working, still = evidence(with_condition(rank(1, WORKING))), evidence(with_condition(idle(1)))
    assert actions(replay((50, working), (100, still), stall=60))[-1] == (110, "end")


@pytest.mark.parametrize("name", CONTRADICTIONS)
@pytest.mark.parametrize("change", [{"has_driver": True}, {"others_work": True}])
def test_a_contradiction_is_not_acted_on_under_a_driver_or_beside_work(name, change):
    seen = evidence(CONTRADICTIONS[name][0])._replace(**change)
    assert [action for _, action, _ in replay((400, seen))] in (["explain"], ["note"])


def test_a_clash_that_is_only_polled_counts_and_a_departure_does_not():
    polled = {"inside": "a polling loop", "is_awaited": False, "was_polled": True}
    clash = [waits(n, each, world=2, **polled) for n, each in enumerate(["barrier", "broadcast"])]
    assert ending(clash)[1].proven
    assert not ending([clash[0], gone(1, world=2)])[1].proven


def test_a_member_that_issued_the_call_before_it_left_is_not_needed():
    def left_after(count):
        return gone(1, record=Record(groups=(group("0", range(3), count),)))

    assert (
        ending(with_condition(left_after(4)))[1].proven
        and not ending(with_condition(left_after(5)))[1].proven
    )


def in_group(number, members, size=16, sequence=5, backend="gloo"):
    call = Call(backend, "1", sequence, "all_reduce", size)
    record = recorded(call, groups=[group("1", members, sequence, backend)])
    return waits(number, "all_reduce", world=4, record=record)


def test_sibling_groups_with_one_name_are_told_apart():
    def sizes(*each):
        return [in_group(n, range(n // 2 * 2, n // 2 * 2 + 2), s) for n, s in enumerate(each)]

    assert not ending(sizes(8, 8, 16, 16))[1].proven
    assert ending(sizes(8, 8, 16, 32))[1].proven


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_calls_under_different_numbers_are_no_clash(backend):
    ranks = [in_group(n, range(4), 8 + n % 2, 5 + n % 2, backend) for n in range(4)]
    assert not ending(ranks)[1].proven


def test_a_spare_rank_may_leave_a_rendezvous_that_does_not_count_on_it():
    assert not ending([joining(0, 2), joining(1, 2), gone(2, join=None)])[1].proven


@pytest.mark.parametrize(
    ("join", "launch"),
    [({}, {"port_was_given": True}), ({"endpoint": "n1:7"}, {}), ({"timeout": 60}, {})],
    ids=["the user's port", "the script's port", "the script's timeout"],
)
def test_others_may_yet_fill_a_rendezvous_that_is_not_ours(join, launch):
    assert not ending([joining(n, 3, **join) for n in range(2)], launch)[1].proven


def test_a_warning_does_not_disable_a_later_ending():
    unlinked, whole = evidence(PEERS, world=3), evidence(with_condition(waits(1, "barrier")))
    assert actions(replay((400, unlinked), (10, whole))) == [(30.5, "explain"), (404, "end")]


def retrying(**times):
    ranks = [rank(n, WORKING, 2, stack=at(7), phase=Phase.JOINED) for n in range(2)]
    return evidence([each._replace(**times) for each in ranks])


def test_a_busy_job_that_gets_nowhere_gets_a_note_and_only_step_timeout_ends_it():
    (note,) = replay((1000, retrying(last_progress_at=0, last_collective_at=0)))
    assert (*note[:2], *essence(note[2])) == (300.5, "note", "no-progress", (0, 1), 7)
    assert actions(replay((1000, retrying(last_progress_at=0)), stall=20)) == [(20.5, "note")]
    assert replay((1000, retrying(last_collective_at=0))) == []
    (end,) = replay((1000, retrying(last_collective_at=0)), step=60)
    assert (*end[:2], end[2].cause, end[2].exit_code) == (60.5, "end", "no-progress", 124)
    assert replay((1000, retrying()), step=60) == []


@pytest.mark.parametrize(
    ("one", "cause"), [(idle(1), "rank-blocked"), (rank(1, WORKING), "no-progress")]
)
def test_progress_timeout_counts_every_wait(one, cause):
    when, verdict = ending(with_condition(one), progress=60)
    assert (when, verdict.cause, verdict.culprits) == (60.5, cause, (1,))


@pytest.mark.parametrize(
    ("seen", "limits"),
    [
        (evidence(with_condition(idle(1))), {"stall": 60}),
        (evidence(with_condition(rank(1, WORKING))), {"progress": 60}),
        (retrying(last_collective_at=0), {"step": 60}),
    ],
)
def test_no_limit_runs_out_in_seconds_that_the_evidence_does_not_cover(seen, limits):
    late = seen._replace(lag=4)
    decisions = replay((58, seen), (5, late), (9, ALL_WORK), **limits)
    assert "end" not in [action for _, action, _ in decisions]
    assert replay((69, late), **limits)[-1][:2] == (64.5, "end")


@pytest.mark.parametrize(
    ("seconds", "seen", "options"),
    [
        (40, evidence(with_condition(idle(1))), {}),
        (400, retrying(last_progress_at=0), {}),
        (15, evidence(with_condition(idle(1))), {"may_end": False, "stall": 10}),
    ],
)
def test_a_job_that_pauses_every_epoch_hears_of_it_once(seconds, seen, options):
    def pause(start):
        times = ("last_alive_at", "last_working_at", "last_progress_at")
        ranks = (
            each._replace(**{name: max(getattr(each, name), start) for name in times})
            for each in seen.ranks
        )
        return (seconds, seen._replace(ranks=tuple(ranks))), (5, retrying())

    phases = [phase for epoch in range(6) for phase in pause(epoch * (seconds + 5))]
    assert [action for _, action, _ in replay(*phases, **options)][1:] == ["recovered"]


@pytest.mark.parametrize(
    "one",
    [rank(1, WORKING), rank(1, SPINNING), rank(1, UNKNOWN), waits(1, "barrier", helped=True)],
)
def test_while_one_rank_works_the_job_only_gets_a_note(one):
    (note,) = replay((4000, evidence(with_condition(one))))
    assert (note[0], note[1], note[2].culprits) == (300.5, "note", (1,))


@pytest.mark.parametrize(
    "ranks",
    [with_condition(rank(1, DEBUGGER, is_attended=True)), [rank(n, STOPPED) for n in range(3)]],
    ids=["at a prompt", "suspended"],
)
def test_the_clocks_stand_still_while_a_person_holds_the_job(ranks):
    assert replay((400, evidence(ranks)), stall=5, progress=5) == []
    assert replay((400, evidence(ranks)), (4, evidence(with_condition(idle(1)))), stall=5) == []


def test_a_debugger_that_nobody_can_reach_gets_a_note():
    (note,) = replay((4000, evidence(with_condition(rank(1, DEBUGGER, stack=at(8))))))
    assert (note[1], *essence(note[2])) == ("note", "no-progress", (1,), 8)


def test_a_lost_link_alone_ends_nothing():
    assert replay((400, evidence([rank(0, WORKING), rank(1, LOST)])), stall=5) == []


@pytest.mark.parametrize(
    "launch", [{"world": 4}, {"probed": False}], ids=["never linked", "no probe"]
)
def test_missing_evidence_ends_nothing(launch):
    assert ending(with_condition(idle(1)), launch, stall=5) is None


def test_a_mismatch_that_goes_away_in_time_is_forgotten():
    assert replay((4, evidence(with_condition(waits(1, "barrier")))), (400, ALL_WORK)) == []


def test_warn_speaks_once_and_says_when_the_job_recovers():
    stuck = evidence(with_condition(waits(1, "barrier")))
    again = stuck._replace(
        ranks=tuple(r._replace(last_alive_at=405, last_working_at=405) for r in stuck.ranks)
    )
    decisions = replay((400, stuck), (5, ALL_WORK), (20, again), may_end=False)
    assert [action for _, action, _ in decisions] == ["warn", "recovered", "warn"]


@pytest.mark.parametrize(("late", "spared"), [(0, 10), (25, 39), (600, 90)])
def test_ranks_that_came_before_rank_0_get_the_time_that_torch_backs_off(late, spared):
    came = joining(0)._replace(last_working_at=late, last_alive_at=late)
    before = evidence([rank(0, WORKING, join=None), joining(1), joining(2)])
    decisions = replay((late, before), (200, evidence([came, joining(1), joining(2)])), stall=10)
    when, action, verdict = decisions[-1]
    assert (action, verdict.cause) == ("end", "transport-stuck")
    assert spared <= when - late <= spared + 15


def test_a_job_whose_only_ranks_are_on_a_lost_node_is_explained_and_ended():
    decisions = replay((2000, evidence([gone(0), gone(1), rank(2, "lost")])))
    assert [(action, verdict.cause) for _, action, verdict in decisions] == [
        ("explain", "node-lost"),
        ("end", "node-lost"),
    ]


def test_step_timeout_ends_no_job_whose_backend_counts_no_calls():
    stepless = [
        rank(n, WORKING, phase=Phase.JOINED)._replace(last_collective_at=0) for n in range(3)
    ]
    uncounted = [r._replace(condition=r.condition._replace(counts_calls=False)) for r in stepless]
    assert ending(stepless, step=20) and not ending(uncounted, step=20)
