"""MASTER_ADDR and MASTER_PORT: what hangs or fails under python, and does not under safelaunch."""

import os
import shutil
import socket
import subprocess
import sys

import pytest
from support.harness import wait_for
from support.programs import ALL_REDUCE, PLACE, lightning, places, trained_on

from safelaunch.base.addresses import clean
from safelaunch.rendezvous import network

# A host whose proxy rule swallows TCP to 127.0.0.1. Its name is that of another interface.
SWALLOWED = """#!/bin/sh
set -e
ip link set lo up
ip link add eth0 type veth peer name eth1
ip address add 10.9.9.9/24 dev eth0
ip link set eth0 up && ip link set eth1 up
printf '127.0.0.1 localhost\\n::1 localhost\\n%s box\\n' "$BOX" > hosts.$$
mount --bind hosts.$$ /etc/hosts && hostname box
rule='ip daddr 127.0.0.1 ip protocol tcp counter drop'
nft "table inet t { chain c { type filter hook output priority 0; $rule; }; }"
exec "$@"
"""


@pytest.fixture
def swallowed(script):
    if os.geteuid() or not shutil.which("nft"):
        pytest.skip("needs root and nftables")
    return ["unshare", "--net", "--mount", "--uts", "./" + script(SWALLOWED, "box.sh")]


@pytest.mark.torch
@pytest.mark.cluster
@pytest.mark.full
def test_an_address_that_is_swallowed(launch, script, swallowed):
    script(lightning("devices=2, accelerator='cpu', strategy='ddp'"))
    env = {"MASTER_ADDR": "127.0.0.1", "BOX": "10.9.9.9"}
    plain = launch("train.py", program=[sys.executable], before=swallowed, env=env)
    plain.prints("MEMBER: 1/2")
    rules = ["nsenter", "-t", str(plain.pid), "-n", "nft", "list", "ruleset"]
    wait_for(
        lambda: b"packets 0 " not in subprocess.check_output(rules), "for its SYN to be dropped"
    )

    job = launch("train.py", before=swallowed, env=env).ends_with(0)
    assert trained_on(2, job.out)
    assert "MASTER_ADDR='127.0.0.1' does not connect; using ::1" in job.err
    assert plain.is_running and "All distributed processes registered" not in plain.err


@pytest.mark.torch
@pytest.mark.cluster
@pytest.mark.full
def test_gloos_own_address_is_swallowed_too(launch, script, swallowed):
    job = launch("--devices", 2, script(ALL_REDUCE), before=swallowed, env={"BOX": "127.0.0.1"})
    assert job.ends_with(0).out.count("sum 2") == 2
    assert "GLOO_SOCKET_IFNAME=eth0" in job.err


@pytest.mark.torch
@pytest.mark.cluster
@pytest.mark.full
def test_a_name_with_one_swallowed_address_is_passed_over(launch, script, swallowed):
    """At localhost, a rank that comes first would be refused at ::1, and wait at 127.0.0.1."""
    script("import os, time, torch\ntime.sleep(3 * (os.environ['RANK'] == '0'))" + ALL_REDUCE)
    job = launch("--devices", 2, "train.py", before=swallowed, env={"BOX": "10.9.9.9"})
    assert job.ends_with(0).out.count("sum 2 at ::1") == 2


@pytest.mark.parametrize(
    ("text", "host", "port"),
    [
        ("tcp://node1:29500", "node1", 29500),
        (" node1 \n", "node1", None),
        ("[::1]", "::1", None),
        ("tcp://[fe80::1]:1234/", "fe80::1", 1234),
        ("fd00::7", "fd00::7", None),
        ("0.0.0.0", "", None),
        ("node1:99999", "node1", None),
    ],
)
def test_cleaning(text, host, port):
    assert clean(text) == (host, port)


@pytest.mark.parametrize(
    ("given", "used", "says"),
    [
        ("127.0.0.1", "127.0.0.1", None),
        (" tcp://127.0.0.1 ", "127.0.0.1", "is not a plain host name"),
        ("0.0.0.0", "localhost", "is not a plain host name"),
        ("no such host", "localhost", "does not connect"),
    ],
)
def test_what_works_is_kept_and_a_change_is_said(launch, script, given, used, says):
    job = launch("--devices", 1, script(PLACE), env={"MASTER_ADDR": given}).ends_with(0)
    assert places(job.out)[0]["MASTER_ADDR"] == used
    assert says in job.err if says else job.err.count("\n") == 1


def test_a_taken_port_is_replaced_if_inherited_and_refused_if_asked_for(launch, script):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        job = launch("--devices", 1, script(PLACE), env={"MASTER_PORT": port}).ends_with(0)
        assert places(job.out)[0]["MASTER_PORT"] != str(port) and "is taken" in job.err
        job = launch("--devices", 1, "--master-port", port, "train.py").ends_with(125)
        assert f"(pid {os.getpid()})" in job.err and not job.out


def test_twenty_jobs_at_once_do_not_collide(launch, script, tmp_path):
    script(PLACE + "import time\nwhile not os.path.exists('stop'): time.sleep(0.1)")
    jobs = [launch("--devices", 1, "train.py", env={"MASTER_PORT": 29517}) for _ in range(20)]
    ports = {places(job.prints("}\n").out)[0]["MASTER_PORT"] for job in jobs}
    (tmp_path / "stop").touch()
    assert len(ports) == 20 and not any(job.wait() for job in jobs)


def test_the_jobs_hosts_are_added_to_no_proxy(launch, script):
    script("import os\nprint(os.environ['no_proxy'], os.environ['NO_PROXY'])")
    env = {"https_proxy": "http://127.0.0.1:9", "NO_PROXY": ".corp"}
    assert (
        launch("--devices", 1, "train.py", env=env).ends_with(0).out.split()
        == [".corp,localhost,127.0.0.1,::1"] * 2
    )


def test_trying_an_address_tells_an_open_port_from_a_closed_one():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        assert network.obstacle("127.0.0.1", port) is None
    assert network.obstacle("127.0.0.1", port) == ("connection refused", True)
