"""doctor's checks that move real data: copies between GPUs, and an all-reduce across the job.

Each runs `exercise.py` in child processes, under a time limit, because what it tests may hang.
`stop` is polled meanwhile, and ends a check early if it returns true.
"""

import json
import os
import re
import shlex
import sys
import tempfile
from collections.abc import Sequence
from functools import partial

from ..base import blocking, procfs, timings
from ..base.console import say
from ..base.iterables import without
from ..base.launch import StartedBy, Starts
from ..base.types import Callback, Environ, Json
from ..base.words import count, duration, shorten, some
from ..plan import ENTRY, Request
from ..sites import visible_gpus
from .exercise import CANNOT_TEST, STEP, WRONG_DATA
from .finding import FAILED, NOT_APPLICABLE, OK, WARNING, Finding
from .hardware import LASTING_FIX, gpus_in_use

EXERCISE = os.path.abspath(f"{__file__}/../exercise.py")
# The settings to try if peer-to-peer fails, each with how it leaves peer-to-peer. The mildest is
# first: the second also turns NVLink off.
_WORKAROUNDS = {"NCCL_P2P_LEVEL=NVL": "only over NVLink", "NCCL_P2P_DISABLE=1": "off"}
# The test job gets the user's values for these options, so that it runs where the real job would.
_SETTINGS_KEPT = "nodes node-rank master-addr master-port via srun-args python".split()
# It always gets these, which override the user's variables and settings files.
_SETTINGS_FORCED = """--stall-timeout=15 --on-stall=kill --restarts=0 --preflight=off --dry-run=0
    --no-probe=0 --log-ranks=0 --show-ranks=all --requeue=0 --notify=off""".split()


def gpus_to_test(request: Request) -> tuple[Sequence[str], dict[str, str]]:
    """Return the GPUs that a check may use, and an environment in which only those are visible."""
    names = request.gpus
    environ = request.ranks_environ
    if not request.plan.launch.devices:
        # The script will choose its own GPUs, and is unlikely to choose one that is in use.
        in_use = gpus_in_use()

        def is_in_use(name: str) -> bool:
            return any(name == index or uuid.startswith(name) for index, uuid in in_use)

        names = tuple(name for name in names if not is_in_use(name))
    if names != request.machine.gpus:
        environ.update(visible_gpus.choose(names, request.machine.gpu_variable, environ))
    return names, environ


def peer_to_peer(python: str, env: Environ, stop: Callback) -> Finding:
    """Test copies between the GPUs. If they fail, look for a setting that works around that.

    A workaround counts only if the plain test fails both before and after it, because the first
    failure may have been only a slow start. The host is blamed only for a hang or for wrong data,
    since an error may come from the software or its settings.
    """
    base_env = without(env, "NCCL_P2P_LEVEL")

    def trial(setting: str = "NCCL_P2P_DISABLE=0") -> blocking.Result:
        """Run the test once, with a NAME=VALUE setting. By default peer-to-peer is fully on."""
        name, _, value = setting.partition("=")
        return blocking.run(
            [python, EXERCISE, "pairs"],
            timings.TRIAL_STARTS,
            between_lines=timings.TRIAL_STEPS,
            env={**base_env, "NCCL_P2P_DISABLE": "0", name: value},
            stop=stop,
            with_errors=True,
        )

    finding = partial(Finding, "peer-to-peer")
    say("testing copies between the GPUs")
    first = trial()
    if first.code == 0:
        return finding(OK, "every pair of GPUs copies correctly")
    if first.code == CANNOT_TEST or not _last_step(first) or stop():
        return finding(NOT_APPLICABLE, first.last_line or "torch did not start")
    saw = _what_went_wrong(first)
    say(f"{saw}; trying again with peer-to-peer restricted")
    cure = next((each for each in _WORKAROUNDS if not stop() and trial(each).code == 0), "")
    again = trial() if cure and not stop() else first
    if stop() or again.code == CANNOT_TEST:
        return finding(NOT_APPLICABLE, "interrupted" if stop() else again.last_line)
    if again.code == 0:
        return finding(OK, "every pair of GPUs copies correctly, at the second try")
    if cure:
        return finding(
            WARNING,
            f"{saw}, and it works with peer-to-peer {_WORKAROUNDS[cure]}",
            f"{cure} works around this for NCCL, but not for DataParallel's direct copies",
            LASTING_FIX,
            cure,
        )
    if first.code not in (None, WRONG_DATA):
        return finding(
            FAILED,
            saw,
            "turning peer-to-peer off does not help, and a job may meet the same error",
            "fix that error, and run `safelaunch doctor` to test again",
        )
    return finding(
        FAILED,
        f"{saw}, also with peer-to-peer off",
        "no NCCL setting that was tried helps, so a job on these GPUs may hang or corrupt data",
        "see dmesg and `nvidia-smi -q` for a faulty GPU or driver",
        hosts=(os.uname().nodename,),
    )


def _last_step(trial: blocking.Result) -> str:
    """Return the last step that the test announced, or "" if it never got to one."""
    steps = re.findall(f"(?m)^{STEP}", trial.output)
    return steps[-1] if steps else ""


def _what_went_wrong(trial: blocking.Result) -> str:
    """Describe a failed peer-to-peer test: at which step it failed, and how."""
    step = _last_step(trial)
    if trial.code is None:
        return f"{step} hung"
    if trial.code == WRONG_DATA:
        return f"{step} gave wrong data"
    error = _error_in(trial.output.rpartition(f"{step}\n")[2])
    return f"{step} failed: {shorten(error, 400) or f'exit status {trial.code}'}"


def _error_in(output: str) -> str:
    """Return the first and last lines of the exception in some output, or else its last line.

    torch's message may run over several lines, and NCCL's reason is in the last of them.
    """
    exception = re.search(r"(?ms)^[\w.]*(?:Error|Exception): .*", output)
    lines = (exception[0] if exception else output).strip().splitlines()
    if not lines:
        return ""
    if exception and lines[0] != lines[-1]:
        return f"{lines[0]} {lines[-1]}"
    return lines[-1]


def all_reduce(request: Request, backend: str, env_fixes: Environ, stop: Callback) -> Finding:
    """Test an all-reduce on a backend, with `env_fixes` added to the environment.

    The test is a job of its own under safelaunch. So it runs on all the nodes, and if it hangs or
    fails, its report says on which rank and why.
    """
    check = f"{backend} all-reduce"
    say(f"testing an all-reduce on {backend}")
    given = request.settings.given.values()
    kept = [f"--{each.option}={each.text}" for each in given if each.option in _SETTINGS_KEPT]
    if request.plan.hosts:
        srun_args = [*request.settings.srun_args, f"--nodelist={','.join(request.plan.hosts)}"]
        kept.append(f"--srun-args={shlex.join(srun_args)}")
    with tempfile.TemporaryDirectory() as folder:
        options = [
            *kept,
            *_SETTINGS_FORCED,
            f"--run-dir={folder}",
            *_rank_options(request, backend),
        ]
        argv = [sys.executable, ENTRY, *options, EXERCISE, backend]
        env = {**request.environ, **request.own_variables, **env_fixes}
        outcome = blocking.run(argv, timings.TRIAL_JOB, env=env, stop=stop, with_errors=True)
        report = json.loads(procfs.read(f"{folder}/report.json") or "{}")
    if outcome.code != 0:
        return _failed_all_reduce(check, outcome, report)
    ranks = report.get("ranks", [])
    hosts = some((rank["host"] for rank in ranks), 8)
    where = f" on {count(len(ranks), 'rank')} ({hosts})" if ranks else ""
    return Finding(check, OK, f"the sum is right{where}")


def _failed_all_reduce(check: str, outcome: blocking.Result, report: Json) -> Finding:
    """Return the finding for a test job that failed. `report` is its report.json, or is empty."""
    ranks = report.get("ranks", [])
    hung = f"it did not finish in {duration(timings.TRIAL_JOB)}"
    saw = report.get("summary") or (hung if outcome.code is None else outcome.last_line)
    culprit_hosts = {rank["host"] for rank in ranks if rank["rank"] in report["culprits"]}
    blamed = some(sorted(culprit_hosts))
    fallback = f"repair or leave out {blamed}" if blamed else "see the other checks"
    # A failure on every host singles none of them out as faulty.
    blames_every_host = culprit_hosts == {rank["host"] for rank in ranks}
    return Finding(
        check,
        FAILED,
        saw=f"on {blamed}: {saw}" if blamed else saw,
        consequence="no job can train here",
        fix=(report.get("fix") or fallback).rstrip("."),
        hosts=() if blames_every_host else tuple(culprit_hosts),
    )


def _rank_options(request: Request, backend: str) -> list[str]:
    """Return the options that say how many ranks the test job has, and where they run."""
    plan = request.plan
    if plan.started_by is not StartedBy.USER and plan.supervisors > 1:
        return []  # Another launcher has started a doctor in each task, and each runs one rank.
    if backend == "nccl":
        return ["--devices=auto"]
    if plan.launch.nodes > 1:
        return ["--devices=1"]
    # On one node, gloo gets two ranks. The GPUs are hidden, or a host with one would refuse that.
    via = [] if plan.starts is Starts.TORCHRUN else ["--via=local"]
    return [*via, "--devices=2", f"--env={request.machine.gpu_variable}="]
