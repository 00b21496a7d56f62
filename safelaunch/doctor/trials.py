"""Checks that move real data. Each runs in child processes, under a time limit."""

import json
import os
import shlex
import sys
import tempfile
from collections.abc import Mapping, Sequence
from functools import partial

from ..base import blocking, console, timings, words
from ..plan import ENTRY, Request
from ..sites import gpus
from ..sites.site import TASK
from .exercise import CANNOT_TEST
from .finding import FAILED, NOT_APPLICABLE, OK, WARNING, Finding, Stop
from .hardware import LASTING_FIX, gpus_in_use

EXERCISE = os.path.join(os.path.dirname(os.path.abspath(__file__)), "exercise.py")
# The second also turns NVLink off.
_CURES = {"NCCL_P2P_LEVEL=NVL": "only over NVLink", "NCCL_P2P_DISABLE=1": "off"}
_SETTINGS_KEPT = "nodes node-rank master-addr master-port via srun-args python".split()
_SETTINGS_FORCED = "stall-timeout=15 on-stall=kill restarts=0 preflight=off"
_SETTINGS_FORCED += " dry-run=0 no-probe=0 log-ranks=0 show-ranks=all requeue=0 notify=off"


def own_gpus(request: Request) -> tuple[Sequence[str], dict[str, str]]:
    """Those that a trial may use, and an environment that shows no other."""
    names, environ = request.gpus, request.ranks_environ
    if not request.plan.launch.devices:  # The script will choose, and hardly one that is in use.
        in_use = gpus_in_use()
        names = tuple(
            n for n in names if not any(n == at or uuid.startswith(n) for at, uuid in in_use)
        )
    if names != request.machine.gpus:
        environ.update(gpus.choose(names, request.machine.gpu_variable, environ))
    return names, environ


def peer_to_peer(python: str, env: Mapping[str, str], stop: Stop) -> Finding:
    """A warning has a cure. It takes two failures without that, and a success with it between."""
    usual = {name: value for name, value in env.items() if name != "NCCL_P2P_LEVEL"}

    def trial(setting: str = "NCCL_P2P_DISABLE=0") -> blocking.Result:
        argv, steps = [python, EXERCISE, "pairs"], timings.TRIAL_STEPS
        given = {**usual, "NCCL_P2P_DISABLE": "0", **dict([setting.partition("=")[::2]])}
        return blocking.run(argv, timings.TRIAL_STARTS, between_lines=steps, env=given, stop=stop)

    finding = partial(Finding, "peer-to-peer")
    console.say("testing copies between the GPUs")
    if (first := trial()).code == 0:
        return finding(OK, "every pair of GPUs copies correctly")
    if first.code == CANNOT_TEST or not first.last_line or stop():
        return finding(NOT_APPLICABLE, first.last_line or "torch did not start")
    saw = f"{first.last_line} {'hung' if first.code is None else 'failed or gave wrong data'}"
    console.say(f"{saw}; trying again with less peer-to-peer")
    cure = next((each for each in _CURES if not stop() and trial(each).code == 0), "")
    again = trial() if cure and not stop() else first  # The first may only have started cold.
    if stop() or again.code == CANNOT_TEST:
        return finding(NOT_APPLICABLE, "interrupted" if stop() else again.last_line)
    if again.code == 0:
        return finding(OK, "every pair of GPUs copies correctly, at the second try")
    if cure:
        limit = f"{cure} is the cure for NCCL, but not for DataParallel's direct copies"
        saw = f"{saw}, and it works with peer-to-peer {_CURES[cure]}"
        return finding(WARNING, saw, limit, LASTING_FIX, cure)
    fix = "see dmesg and `nvidia-smi -q` for a faulty GPU or driver"
    saw, here = f"{saw}, also with peer-to-peer off", os.uname().nodename
    return finding(FAILED, saw, "that is not the cure", fix, hosts=(here,))


def all_reduce(request: Request, backend: str, env_fixes: Mapping[str, str], stop: Stop) -> Finding:
    """As a job of its own under safelaunch, so on all the nodes, and with a verdict if it hangs."""
    check = f"{backend} all-reduce"
    console.say(f"testing an all-reduce on {backend}")
    given = request.settings.given.values()
    kept = [f"--{each.option}={each.text}" for each in given if each.option in _SETTINGS_KEPT]
    if request.plan.hosts:
        words_for_srun = [*request.settings.srun_args, f"--nodelist={','.join(request.plan.hosts)}"]
        kept.append(f"--srun-args={shlex.join(words_for_srun)}")
    forced = [f"--{setting}" for setting in _SETTINGS_FORCED.split()]
    with tempfile.TemporaryDirectory() as folder:
        options = [*kept, *forced, f"--run-dir={folder}", *_shape(request, backend)]
        argv = [sys.executable, ENTRY, *options, EXERCISE, backend]
        env = {**request.environ, **request.own_variables, **env_fixes}
        outcome = blocking.run(argv, timings.TRIAL_JOB, env=env, stop=stop, with_errors=True)
        try:
            with open(f"{folder}/report.json") as file:
                report = json.load(file)
        except OSError:
            report = {}
    ranks = report.get("ranks", [])
    if outcome.code == 0:
        names = words.some((rank["host"] for rank in ranks), 8)
        where = f" on {words.count(len(ranks), 'rank')} ({names})" if ranks else ""
        return Finding(check, OK, f"the sum is right{where}")
    hung = f"it did not finish in {words.duration(timings.TRIAL_JOB)}"
    saw = report.get("summary") or (hung if outcome.code is None else outcome.last_line)
    hosts = {rank["host"] for rank in ranks if rank["rank"] in report["culprits"]}
    blamed, are_all = words.some(sorted(hosts)), hosts == {rank["host"] for rank in ranks}
    fallback = f"mend or leave out {blamed}" if blamed else "see the other checks"
    fix = (report.get("fix") or fallback).rstrip(".")
    saw = f"on {blamed}: {saw}" if blamed else saw
    return Finding(
        check, FAILED, saw, "no job can train here", fix, hosts=() if are_all else (*hosts,)
    )


def _shape(request: Request, backend: str) -> list[str]:
    plan = request.plan
    if request.site.kind == TASK and plan.supervisors > 1:
        return []
    if plan.launch.nodes > 1:
        return ["--devices=auto" if backend == "nccl" else "--devices=1"]
    if backend == "nccl":
        return ["--devices=auto"]
    local = [] if plan.has_agent else ["--via=local"]
    return [*local, "--devices=2", f"--env={request.machine.gpu_variable}="]
