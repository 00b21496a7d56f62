"""Checks that move real data. Each runs in child processes, under a time limit."""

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
from ..base.types import Callback, Environ
from ..base.words import count, duration, shorten, some
from ..plan import ENTRY, Request
from ..sites import visible_gpus
from .exercise import CANNOT_TEST, STEP, WRONG_DATA
from .finding import FAILED, NOT_APPLICABLE, OK, WARNING, Finding
from .hardware import LASTING_FIX, gpus_in_use

EXERCISE = os.path.abspath(f"{__file__}/../exercise.py")
# The second also turns NVLink off.
_CURES = {"NCCL_P2P_LEVEL=NVL": "only over NVLink", "NCCL_P2P_DISABLE=1": "off"}
_SETTINGS_KEPT = "nodes node-rank master-addr master-port via srun-args python".split()
_SETTINGS_FORCED = """--stall-timeout=15 --on-stall=kill --restarts=0 --preflight=off --dry-run=0
    --no-probe=0 --log-ranks=0 --show-ranks=all --requeue=0 --notify=off""".split()


def own_gpus(request: Request) -> tuple[Sequence[str], dict[str, str]]:
    """Those that a trial may use, and an environment that shows no other."""
    names = request.gpus
    environ = request.ranks_environ
    if not request.plan.launch.devices:  # The script will choose, and hardly one that is in use.
        in_use = gpus_in_use()
        names = tuple(
            n for n in names if not any(n == at or uuid.startswith(n) for at, uuid in in_use)
        )
    if names != request.machine.gpus:
        environ.update(visible_gpus.choose(names, request.machine.gpu_variable, environ))
    return names, environ


def peer_to_peer(python: str, env: Environ, stop: Callback) -> Finding:
    """Test copies between the GPUs. If they fail, look for a setting that cures that.

    A cure counts only if the plain test fails both before and after it. The host is blamed only for
    a hang or for wrong data, since an error may come from the software or its settings.
    """
    usual = without(env, "NCCL_P2P_LEVEL")

    def trial(setting: str = "NCCL_P2P_DISABLE=0") -> blocking.Result:
        name, _, value = setting.partition("=")
        return blocking.run(
            [python, EXERCISE, "pairs"],
            timings.TRIAL_STARTS,
            between_lines=timings.TRIAL_STEPS,
            env={**usual, "NCCL_P2P_DISABLE": "0", name: value},
            stop=stop,
            with_errors=True,
        )

    finding = partial(Finding, "peer-to-peer")
    say("testing copies between the GPUs")
    if (first := trial()).code == 0:
        return finding(OK, "every pair of GPUs copies correctly")
    if first.code == CANNOT_TEST or not _last_step(first) or stop():
        return finding(NOT_APPLICABLE, first.last_line or "torch did not start")
    saw = _what_went_wrong(first)
    say(f"{saw}; trying again with less peer-to-peer")
    cure = next((each for each in _CURES if not stop() and trial(each).code == 0), "")
    again = trial() if cure and not stop() else first  # The first may only have started cold.
    if stop() or again.code == CANNOT_TEST:
        return finding(NOT_APPLICABLE, "interrupted" if stop() else again.last_line)
    if again.code == 0:
        return finding(OK, "every pair of GPUs copies correctly, at the second try")
    if cure:
        return finding(
            WARNING,
            f"{saw}, and it works with peer-to-peer {_CURES[cure]}",
            f"{cure} is the cure for NCCL, but not for DataParallel's direct copies",
            LASTING_FIX,
            cure,
        )
    if first.code not in (None, WRONG_DATA):
        return finding(
            FAILED,
            saw,
            "turning peer-to-peer off does not help, and a job may meet the same error",
            "mend that error, and run `safelaunch doctor` to test again",
        )
    return finding(
        FAILED,
        f"{saw}, also with peer-to-peer off",
        "that is not the cure",
        "see dmesg and `nvidia-smi -q` for a faulty GPU or driver",
        hosts=(os.uname().nodename,),
    )


def _last_step(trial: blocking.Result) -> str:
    steps = re.findall(f"(?m)^{STEP}", trial.output)
    return steps[-1] if steps else ""


def _what_went_wrong(trial: blocking.Result) -> str:
    step = _last_step(trial)
    if trial.code is None:
        return f"{step} hung"
    if trial.code == WRONG_DATA:
        return f"{step} gave wrong data"
    after_it = trial.output.rpartition(f"{step}\n")[2]
    # torch's message may run over several lines, and NCCL's reason is in the last of them.
    messages = re.findall(r"(?ms)^[\w.]*(?:Error|Exception): .*", after_it)
    lines = (messages[-1] if messages else after_it).strip().splitlines()
    ends = dict.fromkeys(lines[:1] + lines[-1:] if messages else lines[-1:])
    return f"{step} failed: {shorten(' '.join(ends), 400) or f'exit status {trial.code}'}"


def all_reduce(request: Request, backend: str, env_fixes: Environ, stop: Callback) -> Finding:
    """As a job of its own under safelaunch, so on all the nodes, and with a verdict if it hangs."""
    check = f"{backend} all-reduce"
    say(f"testing an all-reduce on {backend}")
    given = request.settings.given.values()
    kept = [f"--{each.option}={each.text}" for each in given if each.option in _SETTINGS_KEPT]
    if request.plan.hosts:
        words_for_srun = [*request.settings.srun_args, f"--nodelist={','.join(request.plan.hosts)}"]
        kept.append(f"--srun-args={shlex.join(words_for_srun)}")
    with tempfile.TemporaryDirectory() as folder:
        options = [*kept, *_SETTINGS_FORCED, f"--run-dir={folder}", *_shape(request, backend)]
        argv = [sys.executable, ENTRY, *options, EXERCISE, backend]
        env = {**request.environ, **request.own_variables, **env_fixes}
        outcome = blocking.run(argv, timings.TRIAL_JOB, env=env, stop=stop, with_errors=True)
        report = json.loads(procfs.read(f"{folder}/report.json") or "{}")
    ranks = report.get("ranks", [])
    if outcome.code == 0:
        names = some((rank["host"] for rank in ranks), 8)
        where = f" on {count(len(ranks), 'rank')} ({names})" if ranks else ""
        return Finding(check, OK, f"the sum is right{where}")
    hung = f"it did not finish in {duration(timings.TRIAL_JOB)}"
    saw = report.get("summary") or (hung if outcome.code is None else outcome.last_line)
    hosts = {rank["host"] for rank in ranks if rank["rank"] in report["culprits"]}
    blamed = some(sorted(hosts))
    are_all = hosts == {rank["host"] for rank in ranks}
    fallback = f"mend or leave out {blamed}" if blamed else "see the other checks"
    fix = (report.get("fix") or fallback).rstrip(".")
    saw = f"on {blamed}: {saw}" if blamed else saw
    return Finding(
        check, FAILED, saw, "no job can train here", fix, hosts=() if are_all else (*hosts,)
    )


def _shape(request: Request, backend: str) -> list[str]:
    plan = request.plan
    if request.plan.started_by is not StartedBy.USER and plan.supervisors > 1:
        return []
    if plan.launch.nodes > 1:
        return ["--devices=auto" if backend == "nccl" else "--devices=1"]
    if backend == "nccl":
        return ["--devices=auto"]
    local = [] if plan.starts is Starts.TORCHRUN else ["--via=local"]
    return [*local, "--devices=2", f"--env={request.machine.gpu_variable}="]
