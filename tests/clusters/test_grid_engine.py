"""On a real Grid Engine from Debian, of two nodes, with MPICH to start the copies."""

import re
import sys
from pathlib import Path

import pytest
from support.harness import wait_for

from clusters.test_identity import EXCHANGE, JOBS, each_got_its_own, needs

pytestmark = [pytest.mark.cluster, pytest.mark.full]
SHARE, PROGRAMS = Path("/usr/share/gridengine"), Path("/usr/lib/gridengine")
PARALLEL = """pe_name mpi, slots 99, user_lists NONE, xuser_lists NONE, start_proc_args NONE,
    stop_proc_args NONE, allocation_rule 1, control_slaves TRUE, job_is_first_task FALSE,
    urgency_slots min, accounting_summary FALSE, qsort_args NONE"""


def with_values(text, **values):
    for name, value in values.items():
        text = re.sub(rf"(?m)^{name}\s.*", f"{name} {value}", text)
    return text


@pytest.fixture
def qsub(lab, script, tmp_path):
    needs("qsub")
    root = tmp_path / "sge"
    env = {"SGE_ROOT": str(root), "SGE_CELL": "default"}

    def run(program, *words, host="login"):
        return lab.run(PROGRAMS / program, *words, host=host, cwd=tmp_path, env=env)

    for folder in ("db", "qmaster", "execd"):
        (root / folder).mkdir(parents=True)
    for name in ("bin", "lib", "util", "utilbin"):
        (root / name).symlink_to(f"/var/lib/gridengine/{name}")
    places = {"spooling_params": root / "db", "qmaster_spool_dir": root / "qmaster"}
    bootstrap = with_values((SHARE / "default-bootstrap").read_text(), admin_user="none", **places)
    script(bootstrap, "sge/default/common/bootstrap")
    script("login\n", "sge/default/common/act_qmaster")
    builtin = dict.fromkeys(("rsh_command", "rsh_daemon"), "builtin")
    usual = (SHARE / "default-configuration").read_text()
    usual = with_values(usual, execd_spool_dir=root / "execd", min_uid=0, min_gid=0, **builtin)
    run("spoolinit", "berkeleydb", "libspoolb", root / "db", "init")
    run("spooldefaults", "configuration", script(usual, "configuration"))
    run("spooldefaults", "complexes", SHARE / "util/resources/centry")
    run("spooldefaults", "usersets", SHARE / "util/resources/usersets")
    run("spooldefaults", "managers", "root")
    quiet = ["sh", "-c", '"$0" </dev/null >/dev/null 2>&1']
    lab.run(*quiet, PROGRAMS / "sge_qmaster", env=env)
    wait_for(lambda: lab.run("sh", "-c", f"{PROGRAMS}/qconf -sm 2>&1; true", env=env) == "root")
    run("qconf", "-as", "login")
    run("qconf", "-Ap", script(re.sub(r",\s+", "\n", PARALLEL) + "\n", "pe"))
    queue = {"qname": "all.q", "hostlist": "n1 n2", "slots": JOBS, "pe_list": "mpi"}
    queue = with_values(run("qconf", "-sq"), load_thresholds="NONE", **queue)
    run("qconf", "-Aq", script(queue + "\n", "queue"))
    schedule = with_values(run("qconf", "-ssconf"), schedule_interval="0:0:1")
    run("qconf", "-Msconf", script(schedule + "\n", "schedule"))
    for host in ("n1", "n2"):
        lab.run(*quiet, PROGRAMS / "sge_execd", host=host, env=env)

    def submit(line, *options):
        words = ["-sync", "y", "-V", "-cwd", "-j", "y", "-o", "out", "-S", "/bin/sh", *options]
        job = script(f"PATH={tmp_path}/mpich:{Path(sys.executable).parent}:$PATH\n{line}\n", "job")
        run("qsub", *words, "-pe", "mpi", 2, job)
        return (tmp_path / "out").read_text()

    script('#!/bin/sh\nexec mpirun.mpich "$@"', "mpich/mpirun")
    return submit


def test_the_line_that_a_batch_shell_is_given_works_for_twenty_jobs(qsub, script):
    refused = qsub(f"safelaunch {script(EXCHANGE)}; true")
    line = re.search(r"mpirun -np 2 -ppn 1 safelaunch .*", refused)[0]
    output = qsub(f"{line} $SGE_TASK_ID", "-t", f"1-{JOBS}")
    assert each_got_its_own(output, range(1, JOBS + 1)), output
    assert output.count("2 ranks on 2 nodes") == JOBS
