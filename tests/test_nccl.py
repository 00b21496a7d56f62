"""Evidence shaped as ProcessGroupNCCL and its recorder produce it. No GPU has made any of it."""

from histories import at, evidence, inside, joining, replay, waits
from simulation import entry, record, watch

from safelaunch.judge import recorder
from safelaunch.report.advice import Case, advise
from safelaunch.report.summary import summarise

WORLD = {"0": range(3)}
SYNC = at(30, "loss.item()")
DONE = [entry(1, retired=True)]


def spins(entries, stack=SYNC, groups=WORLD):
    return {"stack": stack, "cpu": 1, "record": record(entries, groups)}


def test_spinning_waits_do_not_hide_a_blocked_rank():
    blocked = {"stack": at(20, "queue.get()"), "record": record(DONE, WORLD)}
    when, verdict = watch([spins([*DONE, entry(2)])] * 2 + [blocked], stall=20)
    assert (20 < when < 23, verdict.cause, verdict.culprits) == (True, "rank-blocked", (2,))


def test_a_barrier_against_a_larger_all_reduce_is_proven():
    barrier = spins([entry(1, "nccl:all_reduce_barrier", size=1)], inside("barrier", 40))
    when, verdict = watch([spins([entry(1, size=1000)])] * 2 + [barrier])
    assert (when < 7, verdict.culprits) == (True, (2,))
    assert summarise(verdict, evidence([])) == "rank 2 waits in barrier, ranks 0-1 in all_reduce"


def test_a_barrier_pairs_with_an_all_reduce_of_one_float():
    barrier = spins([entry(1, "nccl:all_reduce_barrier", size=1)], inside("barrier", 40))
    assert watch([spins([entry(1, size=1)])] * 2 + [barrier], seconds=200) is None


def test_parts_of_a_coalesced_call_never_retire_and_are_not_pending():
    parts = [entry(1, "nccl:_broadcast_oop"), entry(1, "nccl:send 0->1", is_p2p=True)]
    entries = [*parts, entry(1, "nccl:coalesced", retired=True)]
    assert record(entries, WORLD).pending == ()
    assert watch([spins(entries)] * 3, stall=10) is None


def test_a_pending_coalesced_call_proves_nothing():
    ranks = [
        spins([entry(1, "nccl:broadcast", size=n + 1), entry(1, "nccl:coalesced")])
        for n in range(3)
    ]
    assert watch(ranks, seconds=200) is None


def test_a_collective_queued_behind_long_gpu_work_proves_nothing():
    not_there_yet = spins(DONE, at(25, "torch.cuda.synchronize()"))
    assert watch([spins([*DONE, entry(2)])] * 2 + [not_there_yet], stall=10) is None
    assert watch([spins([*DONE, entry(2)])] * 3, seconds=200) is None


def test_one_known_not_to_have_started_is_never_ended():
    timed = [entry(1, retired=True, time_discovered_started_ns=11), entry(2)]
    assert watch([spins(timed)] * 3, stall=10) is None


def test_ranks_at_syncs_on_different_groups_prove_nothing():
    groups = {"0": range(3), "1": range(3)}
    ranks = [spins([entry(1, group=name)], groups=groups) for name in "001"]
    when, verdict = watch(ranks, stall=60)
    assert (when > 60, verdict.proven, verdict.cause, verdict.culprits) == (
        True,
        False,
        "collective-mismatch",
        (2,),
    )


def test_groups_used_in_different_orders_are_a_mismatch():
    groups = {"0": range(3), "1": range(3)}
    ranks = [
        spins([entry(1, group=name) for name in order], groups=groups)
        for order in ("01", "01", "10")
    ]
    assert watch(ranks, stall=10)[1].culprits == (2,)


def test_lazy_set_up_is_no_deadlock_and_if_it_never_ends_no_rank_is_blamed():
    when, verdict = watch([spins([], inside("all_reduce", 10))] * 3)
    assert (when > 300, verdict.cause, verdict.culprits) == (True, "transport-stuck", ())
    sides = [spins([], inside(call, 10)) for call in ("send", "recv", "recv")]
    assert watch(sides, seconds=200) is None


def test_the_first_collective_that_never_finishes_gets_the_advice_on_hardware():
    verdict = watch([spins([entry(1)])] * 3, stall=10)[1]
    assert (verdict.cause, verdict.culprits) == ("transport-stuck", ())
    advice = str(advise(Case(verdict, evidence([waits(0, "all_reduce", backend="nccl")]))))
    assert all(
        word in advice for word in ("NCCL_P2P_DISABLE", "IOMMU", "ACS", "NCCL_SOCKET_IFNAME")
    )


def test_an_unretired_send_is_pending_on_nccl_but_may_be_long_done_on_gloo():
    def pending(name):
        return record([{**entry(1, name), "is_p2p": True}], WORLD).pending

    assert pending("nccl:send 0->1") and not pending("gloo:send 0->1")


def test_a_rendezvous_that_never_finishes_is_put_down_to_the_network():
    seen = evidence([joining(number) for number in range(3)])
    verdict = replay((12, seen), stall=10)[-1][2]
    advice = str(advise(Case(verdict, seen)))
    assert verdict.cause == "transport-stuck"
    assert "cannot connect to one another" in advice and "Flight Recorder" not in advice


def test_a_captured_graph_records_nothing_and_is_left_to_run():
    assert watch([spins(DONE, at(30, "graph.replay()"))] * 3, stall=10) is None


def test_entries_of_a_destroyed_group_are_not_the_new_ones():
    assert (
        record([entry(7), entry(1, retired=True, time_created_ns=30)], WORLD, joined=20).pending
        == ()
    )
    assert record([entry(7, group="9")], WORLD).pending == ()


def test_with_no_recorder_or_another_format_stacks_decide_and_the_report_says_so():
    assert record([{"a_new": "format"}], WORLD) is None
    assert recorder.read({"dumps": {}, "members": {}}, 0) is None
    ranks = [{"stack": inside(call, 10), "cpu": 1} for call in ("barrier", "all_reduce", "barrier")]
    when, verdict = watch(ranks, stall=30)
    assert (when > 30, verdict.culprits) == (True, (1,))
    seen = evidence([waits(n, "barrier", record=None) for n in range(3)])
    assert "stacks alone" in advise(Case(verdict, seen)).note
