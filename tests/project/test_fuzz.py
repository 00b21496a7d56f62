"""Our parsers take any input, and answer with a value or a clear refusal."""

import contextlib
import enum
import functools
import json
import math
import tracemalloc
import typing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.histories import gone, idle, waits

from safelaunch.base import wire
from safelaunch.base.addresses import clean
from safelaunch.base.errors import Refusal
from safelaunch.config.cli import Arguments
from safelaunch.config.options import OPTIONS, seconds
from safelaunch.config.settings import merge
from safelaunch.link import messages
from safelaunch.model import Group, Join, NodeState, Record, Shape
from safelaunch.observe import messages as probe
from safelaunch.observe import recorder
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
    snapshot = messages.decode(messages.encode(messages.fold(STATE, "n1")))
    assert messages.unfold(snapshot, 0) == STATE and len(snapshot.parts) == 6


@functools.cache
def well_formed(kind):
    """JSON that fits an annotation, with each record as a list."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Union:
        return st.none() | well_formed(arguments[0])
    if origin is tuple and arguments[-1] is ...:
        return st.lists(well_formed(arguments[0]), max_size=2)
    if origin is tuple or hasattr(kind, "_fields"):
        parts = arguments or typing.get_type_hints(kind).values()
        return st.tuples(*map(well_formed, parts)).map(list)
    if isinstance(kind, enum.EnumMeta):
        return st.sampled_from([member.value for member in kind])
    if origin is dict:
        return st.dictionaries(st.text(max_size=3), st.integers(0, 9), max_size=2)
    plain = {int: st.integers(-(2**63), 2**63), float: st.floats(allow_nan=False)}
    return {**plain, str: st.text(max_size=5), bool: st.booleans()}[kind]


SCALARS = (bool, int, float, str)


def damaged(data, value):
    """A copy with one part, at any depth, replaced by junk, which may be of the right type."""
    if not isinstance(value, (list, dict)) or not value or not data.draw(st.integers(0, 5)):
        return data.draw(JSON | st.from_type(type(value)) if type(value) in SCALARS else JSON)
    copy = value.copy()
    key = data.draw(st.sampled_from(list(copy) if isinstance(copy, dict) else range(len(copy))))
    copy[key] = damaged(data, copy[key])
    return copy


def fits(value, kind):
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Union:
        return value is None or fits(value, arguments[0])
    if type(value) is not (origin or kind):
        return False
    if origin is tuple and arguments[-1] is ...:
        return all(fits(item, arguments[0]) for item in value)
    if origin is tuple or hasattr(kind, "_fields"):
        parts = arguments or typing.get_type_hints(kind).values()
        return len(parts) == len(value) and all(map(fits, value, parts))
    return True


def some_pass_and_some_do_not(read, examples=100):
    """`read` gives None for what is refused. Both must be common, or it tests next to nothing."""
    outcomes = []

    @settings(max_examples=examples)
    @given(st.data())
    def fuzz(data):
        outcomes.append(read(data) is not None)

    fuzz()
    assert min(outcomes.count(True), outcomes.count(False)) >= len(outcomes) / 20, outcomes


LINK_KINDS = list(messages.KINDS.values())
PROBE_KINDS = [probe.Greeting, probe.Answer, Join, probe.Leaving, Shape]


@given(st.sampled_from(LINK_KINDS), st.data())
def test_every_well_formed_link_message_is_read(kind, data):
    line = json.dumps([kind.__name__, data.draw(well_formed(kind))], separators=(",", ":"))
    assert messages.encode(messages.decode(line.encode())) == line.encode() + b"\n"


def test_link_messages_with_any_part_replaced():
    def read(data):
        kind = data.draw(st.sampled_from(LINK_KINDS))
        line = json.dumps([kind.__name__, damaged(data, data.draw(well_formed(kind)))])
        with contextlib.suppress(wire.Malformed):
            message = messages.decode(line.encode())
            assert fits(message, kind)
            return message

    some_pass_and_some_do_not(read)


def test_snapshots_with_any_part_replaced():
    def read(data):
        snapshot = messages.fold(STATE, "n1")
        parts = list(map(json.loads, snapshot.parts))
        if in_a_part := data.draw(st.booleans()):
            at = data.draw(st.sampled_from(range(len(parts))))
            parts[at] = damaged(data, parts[at])
        name, fields = json.loads(
            messages.encode(snapshot._replace(parts=[*map(json.dumps, parts)]))
        )
        line = json.dumps([name, fields if in_a_part else damaged(data, fields)])
        with contextlib.suppress(wire.Malformed):
            state = messages.unfold(messages.decode(line.encode()), 0)
            assert fits(state, NodeState)
            return hash(state)

    some_pass_and_some_do_not(read)


@given(st.binary() | JSON.map(lambda value: json.dumps(value).encode()))
def test_lines_that_are_no_message(line):
    with pytest.raises(wire.Malformed):
        messages.decode(line)


def test_probe_messages_with_any_part_replaced():
    def read(data):
        kind = data.draw(st.sampled_from(PROBE_KINDS))
        message = dict(zip(kind._fields, data.draw(well_formed(kind))))
        assert fits(wire.decode(kind, message), kind)
        try:
            found = wire.decode(kind, damaged(data, message))
        except wire.Malformed as error:
            assert "expected" in str(error) or "lacks" in str(error)
            return None
        assert fits(found, kind)
        return found

    some_pass_and_some_do_not(read)


def entry(sequence, name="nccl:all_reduce", retired=False, group="0", size=4, **more):
    """With the keys of FlightRecorderDetail.hpp's JSON."""
    return {
        "record_id": sequence, "pg_id": 0, "process_group": [group, ""], "profiling_name": name,
        "collective_seq_id": sequence, "p2p_seq_id": 0, "is_p2p": False, "retired": retired,
        "input_sizes": [[size]], "input_dtypes": ["Float"], "state": "scheduled",
        "time_created_ns": 10, "time_discovered_started_ns": 0, **more,
    }  # fmt: skip


DUMP = {"entries": [entry(1, retired=True), entry(2), entry(3, "nccl:send")]}
REPLY = recorder.Reply((DUMP,), (Group("0", ((0, 2, 1),), calls=3),), has_collectives=True)


def test_recorder_dumps_with_any_part_replaced():
    assert len(recorder.read(REPLY, 0).pending) == 2

    def read(data):
        found = recorder.read(REPLY._replace(dumps=(damaged(data, DUMP),)), 0)
        assert fits(found, Record)
        return found if found.is_whole else None

    some_pass_and_some_do_not(read, examples=300)


@given(JSON)
def test_recorder_dumps_of_another_format(entries):
    assert recorder.read(REPLY._replace(dumps=({"entries": entries},)), 0) == Record(
        (), REPLY.groups
    )
