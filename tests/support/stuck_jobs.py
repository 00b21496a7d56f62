"""Jobs that are stuck, each with its cause, its culprits and its line."""

from safelaunch.model import Awaited, Error, Frame, Obstacle, Wait
from safelaunch.model.states import LOST, STOPPED, Phase
from support.histories import LIBRARY, at, gone, group, idle, joining, rank, recorded, waits

PEERS = [waits(0, "all_reduce"), waits(2, "all_reduce")]
PEER_ERROR = "RuntimeError: [gloo/transport/tcp/pair.cc] Connection closed by peer"
LOADER = (Frame(f"{LIBRARY}/torch/utils/data/dataloader.py", 1, "_try_get_data"), *at(20))
NOTHING_PENDING = recorded(groups=[group("0", range(3), 4)])


def with_condition(one):
    return [PEERS[0], one, PEERS[1]]


CONTRADICTIONS = {
    "another operation": (
        with_condition(waits(1, "barrier", line=11)),
        "collective-mismatch",
        (1,),
        11,
    ),
    "one has been served": (
        [waits(0, "broadcast"), waits(1, "broadcast", 6, size=8), waits(2, "all_reduce", line=11)],
        "collective-mismatch",
        (2,),
        11,
    ),
    "other bytes": (
        with_condition(waits(1, "all_reduce", size=8)),
        "collective-mismatch",
        (1,),
        10,
    ),
    "left": (with_condition(gone(1, left_from=at(7))), "rank-left", (1,), 7),
    "left before joining": ([joining(0), gone(1, join=None), joining(2)], "rank-left", (1,), 3),
    "too few": ([joining(0, 4), joining(1, 4)], "missing-ranks", (), 3),
    "world sizes": ([joining(0), joining(1, 4), joining(2)], "settings-differ", (1,), 3),
    "debug levels": ([joining(0, 2), joining(1, 2, debug="DETAIL")], "settings-differ", (1,), 3),
    "one number twice": ([joining(0, 2), joining(1, 2, offset=-1)], "settings-differ", (1,), 3),
    "a barrier in finally": (
        with_condition(waits(1, "barrier", error=Error("KeyError", "x", at(8)))),
        "stuck-exiting",
        (1,),
        8,
    ),
}
CYCLES = {
    "a recv": (
        with_condition(waits(1, "recv", line=12, record=NOTHING_PENDING)),
        "collective-mismatch",
        (1,),
        12,
    ),
    "no recorder": (
        [waits(n, op, record=None) for n, op in enumerate(["barrier", "all_reduce", "barrier"])],
        "collective-mismatch",
        (1,),
        10,
    ),
    "a short timeout": (
        with_condition(waits(1, "barrier", timeout=1799)),
        "collective-mismatch",
        (1,),
        10,
    ),
    "its own store": (
        with_condition(waits(1, "barrier", is_foreign=True)),
        "collective-mismatch",
        (1,),
        10,
    ),
    "only posted": (
        [waits(n, op, is_awaited=False) for n, op in enumerate(["barrier", "gather", "barrier"])],
        "collective-mismatch",
        (1,),
        10,
    ),
    "a member outside": (
        [waits(0, "barrier"), waits(1, "all_reduce")],
        "collective-mismatch",
        (0, 1),
        10,
    ),
}
STALLS = {
    "idle": (with_condition(idle(1)), "rank-blocked", (1,), 20),
    "loader": (
        with_condition(idle(1, stack=LOADER, worker=at(21), wait=Wait(Awaited.LOADER))),
        "loader-stuck",
        (1,),
        21,
    ),
    "stopped": (with_condition(rank(1, STOPPED, fresh=False)), "rank-stopped", (1,), None),
    "finished": (with_condition(idle(1, phase=Phase.EXITING)), "stuck-exiting", (1,), 20),
    "lost": (with_condition(rank(1, LOST, fresh=False, join=None)), "node-lost", (1,), None),
    "all alike": (with_condition(waits(1, "all_reduce")), "transport-stuck", (), 10),
    "a slow broadcast that has served one": (
        [waits(0, "broadcast"), waits(1, "all_reduce", 6), waits(2, "broadcast")],
        "transport-stuck",
        (),
        10,
    ),
    "most poll for one": ([idle(0), idle(1, 25), idle(2)], "rank-blocked", (1,), 25),
    "no route": (
        [joining(0, 2), joining(1, 2, obstacle=Obstacle("timed out"))],
        "unreachable-master",
        (1,),
        3,
    ),
    "rank 0 is late": (
        [
            idle(0, join=None),
            joining(1, 2, obstacle=Obstacle("connection refused", is_refusal=True)),
        ],
        "rank-blocked",
        (0,),
        20,
    ),
    "a port each": (
        [joining(0, 2), joining(1, 2, endpoint="localhost:7")],
        "settings-differ",
        (1,),
        3,
    ),
    "idle between two groups": (
        [joining(0, endpoint="h:7"), idle(1, phase=Phase.LEFT_GROUP), joining(2, endpoint="h:7")],
        "rank-blocked",
        (1,),
        20,
    ),
}
