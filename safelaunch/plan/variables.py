"""The environment of each process that we start."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import NamedTuple

from ..probe import BOOT_FOLDER
from ..sites import slurm
from ..sites.site import Site
from .plan import ALONE, TORCHRUN, Plan
from .request import Request

LEADER = "SAFELAUNCH_LEADER"  # from the outer safelaunch to those under its srun
PROBE = "SAFELAUNCH_PROBE"
TOKEN = "SAFELAUNCH_TOKEN"
HOW_TO_LINK = (
    f"give all nodes the same secret in {TOKEN}, or a home folder that they share, "
    "and let them connect to each other"
)
_FOR_OUR_SRUN = (LEADER, "SLURM_EXIT_ERROR", "SAFELAUNCH_DEVICES")
_DEBUG = {"NCCL_DEBUG": "INFO", "TORCH_DISTRIBUTED_DEBUG": "INFO", "TORCH_CPP_LOG_LEVEL": "INFO"}
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK")
_PROXIES = ("http_proxy", "https_proxy", "all_proxy", "grpc_proxy")
_MOST_NO_PROXY = 256  # hosts: a variable may not exceed 128 KiB


class Note(NamedTuple):
    text: str
    variable: str = ""  # whose change it tells of; --env would undo that change


class Endpoint(NamedTuple):
    """Where the ranks meet. An empty field leaves its variable as it is."""

    address: str = ""
    port: int = 0
    interface: str = ""  # for GLOO_SOCKET_IFNAME
    notes: tuple[Note, ...] = ()


class Run(NamedTuple):
    """What is known only once the job is about to start."""

    id: str = "(chosen at launch)"
    attempt: int = 0
    socket: str = "(chosen at launch)"
    endpoint: Endpoint = Endpoint()
    env_fixes: Mapping[str, str] = {}  # from the preflight
    logs: str = ""  # the folder, with --log-ranks


def build(request: Request, run: Run) -> tuple[list[dict[str, str]], list[Note]]:
    """One environment for each process that we start."""
    settings, command, site, plan = request.settings, request.command, request.site, request.plan
    env, notes = {**request.environ, **run.env_fixes}, list[Note]()
    if LEADER in env:
        env = {name: value for name, value in env.items() if name not in _FOR_OUR_SRUN}
    if not site.owns_rendezvous and not command.is_launcher:
        _drop_strays(env, plan, notes)
    if "SLURM_NTASKS" in env and (plan.via == TORCHRUN or settings.via == "local"):
        del env["SLURM_NTASKS"]  # by which Lightning would wait for Slurm's tasks
    env.update(SAFELAUNCH_RUN_ID=run.id, SAFELAUNCH_RESTART_COUNT=str(run.attempt))
    env.setdefault("NCCL_SET_THREAD_NAME", "1")  # so that their spinning is not taken for work
    _meet(env, run.endpoint, site, notes)
    _share_the_node(env, request, notes)
    env.update(_DEBUG if settings.debug else {})
    if plan.via in (ALONE, TORCHRUN):
        each = [env]
    else:
        each = [{**env, **_rank(env, site, plan, run, at)} for at in range(plan.processes)]
    for env in each:
        env.update(settings.env)
        _add_probe(env, request, run)
    return each, notes


def _drop_strays(env: dict[str, str], plan: Plan, notes: list[Note]) -> None:
    strays = [name for name in env if name in _RANK_VARIABLES or name.startswith("TORCHELASTIC_")]
    if plan.via == ALONE and "NODE_RANK" in env and "WORLD_SIZE" in strays:
        strays.remove("WORLD_SIZE")  # Lightning's way to run on several nodes by hand
    if plan.via == ALONE and strays:
        notes.append(
            Note(f"dropped {', '.join(sorted(strays))}: no launcher has started other ranks")
        )
    for name in strays:
        del env[name]


def _meet(env: dict[str, str], endpoint: Endpoint, site: Site, notes: list[Note]) -> None:
    wanted = {
        "MASTER_ADDR": endpoint.address,
        "MASTER_PORT": str(endpoint.port or ""),
        "GLOO_SOCKET_IFNAME": endpoint.interface,
    }
    env.update({name: value for name, value in wanted.items() if value})
    if not any(env.get(name) or env.get(name.upper()) for name in _PROXIES):
        return
    listed = ",".join(env.get(name, "") for name in ("no_proxy", "NO_PROXY")).split(",")
    known = dict.fromkeys(filter(None, map(str.strip, listed)))
    ours = ["localhost", "127.0.0.1", "::1", env.get("MASTER_ADDR", "")]
    ours += site.hosts[:_MOST_NO_PROXY]
    if "*" not in known and (new := [h for h in dict.fromkeys(ours) if h and h not in known]):
        env["no_proxy"] = env["NO_PROXY"] = ",".join([*known, *new])
        notes.append(Note("added the job's own hosts to no_proxy"))


def _share_the_node(env: dict[str, str], request: Request, notes: list[Note]) -> None:
    settings, machine, plan = request.settings, request.machine, request.plan
    if settings.devices and (picks := settings.devices.picks) and plan.launch.ours:
        names = [machine.gpus[pick] if machine.gpus else str(pick) for pick in picks]
        env["CUDA_VISIBLE_DEVICES"] = ",".join(names)
        text = f"CUDA_VISIBLE_DEVICES={','.join(names)}, from --devices"
        notes.append(Note(text, "CUDA_VISIBLE_DEVICES"))
    if plan.launch.devices > 1:
        mine = plan.launch.devices if plan.via == TORCHRUN else plan.processes
        share = min(machine.cpus // mine, machine.all_cpus // plan.launch.devices)
        env.setdefault("OMP_NUM_THREADS", str(max(1, share)))


def _rank(env: Mapping[str, str], site: Site, plan: Plan, run: Run, at: int) -> dict[str, str]:
    launch, rank, local = plan.launch, plan.first_rank + at, plan.first_local_rank + at
    values: dict[str, object] = {
        **dict.fromkeys(("RANK", "ROLE_RANK"), rank),
        **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), launch.world),
        **dict.fromkeys(("GROUP_RANK", "NODE_RANK"), plan.node),
        "LOCAL_RANK": local,
        "LOCAL_WORLD_SIZE": launch.devices,
        "GROUP_WORLD_SIZE": launch.nodes or site.nodes,
    }
    if site.name == "torchrun" and not plan.regrouped:
        values = {"NODE_RANK": plan.node}
    defaults = {"ROLE_NAME": "default", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
    if site.name == slurm.NAME:
        values["SLURM_NTASKS_PER_NODE"] = launch.devices  # without which Lightning refuses
        values.update(SLURM_PROCID=rank, SLURM_LOCALID=local, SLURM_NTASKS=launch.world)
    # Lightning requeues only when it sees Slurm, and it sees Slurm only when it sees no torchrun.
    if site.name != slurm.NAME or env.get("SLURM_JOB_NAME") in ("bash", "interactive"):
        defaults.update(
            TORCHELASTIC_RUN_ID=run.id,
            TORCHELASTIC_RESTART_COUNT="0",  # torch keys its store by it, which is new each time
            TORCHELASTIC_MAX_RESTARTS="0",
            TORCHELASTIC_USE_AGENT_STORE="False",
        )
    values.update({name: value for name, value in defaults.items() if name not in env})
    return {name: str(value) for name, value in values.items()}


def _add_probe(env: dict[str, str], request: Request, run: Run) -> None:
    settings, command, plan, launch = (
        request.settings,
        request.command,
        request.plan,
        request.plan.launch,
    )
    shape = {"devices": launch.devices, "num_nodes": launch.nodes} if launch.world else {}
    if launch.world and not launch.nodes:
        shape["num_nodes"] = launch.world // launch.devices
    if settings.no_probe:
        for key, value in shape.items():
            env.setdefault(f"PL_TRAINER_{key.upper()}", str(value))
        if plan.via != TORCHRUN:
            env.pop(PROBE, None)
            return
    config = [f"socket={run.socket}", *(f"{key}={value}" for key, value in shape.items())]
    config += ["elastic=1"] if plan.via == TORCHRUN else []
    config += ["agent=1"] if settings.no_probe else []
    config += ["slurm_lone=1"] if launch.slurm and not launch.world else []
    config += ["flag=" + ",".join(command.devices_words)] if command.devices_words else []
    env[PROBE] = " ".join(config)
    others = env["PYTHONPATH"].split(os.pathsep) if env.get("PYTHONPATH") else []
    env["PYTHONPATH"] = os.pathsep.join([BOOT_FOLDER, *(p for p in others if p != BOOT_FOLDER)])
