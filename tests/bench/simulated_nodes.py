"""1,024 supervisors of 16 simulated ranks each, on real connections, for cluster.py."""

import json
import os
import time

import common  # noqa: F401 - for the path to histories
from support.histories import crowd, rank

from safelaunch.link import messages
from safelaunch.link.invitation import Invitation
from safelaunch.link.uplink import connect_to_leader
from safelaunch.model import Launch, NodeState

NODES, EACH = 1024, 16
NOTICED_AFTER = 2  # seconds: two samples, as a real supervisor needs


def snapshots(ranks, still_for=1, serial=0):
    """Each node's message. With a serial number, it is the reply to that request for details."""
    states = (
        NodeState(tuple(ranks[n * EACH : (n + 1) * EACH]), needs_peers=True) for n in range(NODES)
    )
    folded = [messages.fold(each, f"n{n}")._replace(now=still_for) for n, each in enumerate(states)]
    if serial:
        folded = [messages.Description(serial, snapshot) for snapshot in folded]
    return list(map(messages.encode, folded))


def send(lines, texts):
    """Spread over a second, as nodes that tick by themselves would."""
    began = time.monotonic()
    for at, (line, text) in enumerate(zip(lines, texts)):
        time.sleep(max(0, began + at / NODES - time.monotonic()))
        line.sendall(text)


stuck = crowd(NODES * EACH, strays=1).ranks
working = snapshots([rank(number, "working", len(stuck)) for number in range(len(stuck))])
waiting = snapshots(stuck, NOTICED_AFTER)
answers = {b'"Describe",[%d,' % serial: snapshots(stuck, 6, serial) for serial in (1, 2)}
answers[b'"End"'] = [messages.encode(messages.Ended())] * NODES
beats = [messages.encode(messages.Beat())] * NODES

invitation = Invitation(*json.loads(os.environ["SAFELAUNCH_LEADER"]))
lines = [connect_to_leader(invitation, "localhost", invitation.ports[0]) for _ in range(NODES)]
launch = Launch(len(stuck), EACH, NODES)
send(
    lines,
    [messages.encode(messages.Hello(n, NODES, "", launch)) + working[n] for n in range(NODES)],
)
print("linked", flush=True)
while not os.path.exists("fault"):
    send(lines, beats)
for texts in (*[beats] * (NOTICED_AFTER - 1), waiting):
    send(lines, texts)
lines[0].setblocking(False)
orders = b""
while b'"End"' in answers:
    try:
        orders += lines[0].recv(1 << 16)
    except BlockingIOError:
        pass
    order = next((order for order in answers if order in orders), None)
    send(lines, answers.pop(order) if order else beats)
