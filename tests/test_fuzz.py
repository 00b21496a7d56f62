"""Our parsers take any input, and answer with a value or a clear refusal."""

import json
import math
import tracemalloc

import pytest
from histories import gone, idle, waits
from hypothesis import given
from hypothesis import strategies as st

from safelaunch.base import wire
from safelaunch.base.addresses import clean
from safelaunch.base.errors import Refusal
from safelaunch.config.cli import Arguments
from safelaunch.config.options import OPTIONS, seconds
from safelaunch.config.settings import merge
from safelaunch.judge import recorder
from safelaunch.link import messages
from safelaunch.model import observations as probe
from safelaunch.model.evidence import NodeState
from safelaunch.sites.slurm import expand_counts, expand_hosts

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=8) | st.dictionaries(st.text(max_size=8), inner, max_size=3)
    ),
    max_leaves=20,
)
WORDS = [
    *(f"--{name}" for name in OPTIONS),
    "-m",
    "-c",
    "-uX",
    "--",
    "-",
    "2",
    "--nproc",
    "a.py",
    "safelaunch",
]
STATE = NodeState(
    (waits(0, "barrier"), waits(1, "barrier"), idle(2), gone(3, 1, error="KeyError: x")), 1
)


@given(st.lists(st.sampled_from(WORDS) | st.text(max_size=12), max_size=8))
def test_the_command_line(words):
    line = Arguments()
    try:
        line.parse(words)
        merge(line.flags)
    except Refusal as refusal:
        assert refusal.code == 125
    else:
        assert line.target == words[len(words) - len(line.target) :] or line.form != "script"


@given(st.text("0123456789.:- smhdin\n\u0663") | st.text())
def test_durations(text):
    try:
        assert 0 <= seconds(text) < math.inf
    except ValueError as error:
        assert "a duration" in str(error)


@given(st.text("n019[],-(x)", max_size=30) | st.text())
def test_host_lists_and_counts(text):
    for parse in (expand_hosts, expand_counts):
        try:
            assert 0 < len(parse(text)) <= 100_000
        except Refusal as refusal:
            assert "cannot read Slurm's" in str(refusal)


@given(st.text("tcp:/[]1. ") | st.text())
def test_addresses(text):
    host, port = clean(text)
    assert host in text and (port is None or 0 < port < 65536)


@pytest.mark.parametrize(
    ("parse", "text"),
    [
        (expand_hosts, "n[1-999999999]"),
        (expand_hosts, "n" + "[1-999]" * 9),
        (expand_counts, "1(x999999999)"),
    ],
)
def test_a_huge_range_costs_no_memory(parse, text):
    tracemalloc.start()
    try:
        with pytest.raises(Refusal, match="the limit is 100000 nodes"):
            parse(text)
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


def test_evidence_survives_the_link_and_is_folded():
    snapshot = messages.decode(messages.encode(messages.fold(STATE, "n1", 0)))
    assert messages.unfold(snapshot, 0) == STATE and len(snapshot.parts) == 6


@given(st.data(), JSON)
def test_link_messages_with_any_part_replaced(data, junk):
    message = part = json.loads(messages.encode(messages.fold(STATE, "n1", 0)))
    at = 1
    while isinstance(part[at], list) and part[at] and data.draw(st.integers(0, 5)):
        part = part[at]
        at = data.draw(st.integers(0, len(part) - 1))
    part[at] = junk
    try:
        state = messages.unfold(messages.decode(json.dumps(message).encode()), 0)
    except wire.Malformed:
        return
    assert all(type(rank.number) is int and type(rank.state) is str for rank in state.ranks)
    hash(state)


@given(st.binary() | JSON.map(lambda value: json.dumps(value).encode()))
def test_link_lines(line):
    with pytest.raises(wire.Malformed):
        messages.decode(line)


@given(
    st.sampled_from([probe.Greeting, probe.Answer, probe.Joining, probe.Leaving]),
    st.data(),
)
def test_probe_messages(kind, data):
    message = {name: data.draw(JSON) for name in kind._fields}
    try:
        assert isinstance(wire.decode(kind, message), kind)
    except wire.Malformed as error:
        assert "expected" in str(error) or "lacks" in str(error)


@given(JSON, JSON)
def test_recorder_dumps(entries, members):
    reply = {"dumps": {"gloo": {"entries": entries}}, "members": members, "used": True}
    assert recorder.read({**reply, "groups_made": 1, "backends": []}, 0) is None
