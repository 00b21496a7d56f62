"""Launchers, clouds and schedulers other than Slurm: a row for each."""

from __future__ import annotations

import re
from typing import NamedTuple

from ..base.errors import Refusal
from .machine import Machine
from .site import ALLOCATION, NODE, TASK, Environ, Site, joined, number

_MASTER = ("MASTER_ADDR", "MASTER_PORT")
_JOB_IDS = ("SLURM_JOB_ID", "SLURM_STEP_ID", "PBS_JOBID", "LSB_JOBID", "JOB_ID")


class Launcher(NamedTuple):
    """A launcher that starts copies, and the variables by which it tells each its place."""

    name: str
    task: str
    tasks: str
    local_task: str
    local_tasks: str = ""
    node: str = ""
    nodes: str = ""
    job: tuple[str, ...] = ()
    needs: tuple[str, ...] = ()

    def __call__(self, environ: Environ) -> Site | None:
        if not all(environ.get(n) for n in (self.task, self.tasks, self.local_task, *self.needs)):
            return None
        task, tasks = number(environ, self.task), number(environ, self.tasks)
        if task >= tasks:
            raise Refusal(f"{self.task}={task} is not below {self.tasks}={tasks}; correct them")
        nodes = number(environ, self.nodes)
        local_tasks = number(environ, self.local_tasks) or -(-tasks // (nodes or 1))
        site = Site(self.name, TASK, task, tasks, number(environ, self.local_task), local_tasks)
        return site._replace(
            node=number(environ, self.node, task // local_tasks),
            nodes=nodes or -(-tasks // local_tasks),
            job=f"{self.name} {joined(environ, *self.job)}",
            owns_rendezvous="MASTER_ADDR" in self.needs,
            guessed_nodes=self.node not in environ,
        )


# fmt: off
LAUNCHERS = (
    Launcher("torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK",
             "GROUP_WORLD_SIZE", ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", *_MASTER),
             needs=("TORCHELASTIC_RUN_ID", "LOCAL_WORLD_SIZE", *_MASTER)),
    Launcher("deepspeed", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_SIZE", "CROSS_RANK",
             "CROSS_SIZE", _MASTER, needs=("LOCAL_SIZE", *_MASTER)),
    Launcher("Open MPI", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
             "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE",
             job=("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_hnp_uri")),
    Launcher("Flux", "FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID",
             nodes="FLUX_JOB_NNODES", job=("FLUX_JOB_ID",)),
    Launcher("MVAPICH", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK",
             "MV2_COMM_WORLD_LOCAL_SIZE", job=("MPIRUN_ID", *_JOB_IDS, "PWD")),
    Launcher("MPICH", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS",
             job=("PMI_KVSNAME", *_JOB_IDS, "PWD")),
    Launcher("LSF", "JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE", "JSM_NAMESPACE_LOCAL_RANK",
             "JSM_NAMESPACE_LOCAL_SIZE", job=("LSB_JOBID", "PMIX_NAMESPACE")),
)
# fmt: on


def kubeflow(environ: Environ) -> Site | None:
    if not environ.get("PET_NNODES"):
        return None
    # torchrun reads PET_* itself, so an elastic range and PET_RDZV_* need no translation.
    most = {"PET_NNODES": environ["PET_NNODES"].rpartition(":")[2]}
    per_node = environ.get("PET_NPROC_PER_NODE", "")
    tasks = number(environ, "PET_NPROC_PER_NODE") if per_node.isdigit() else 0
    site = Site("Kubeflow", NODE, local_tasks=tasks, node=number(environ, "PET_NODE_RANK"))
    address, port = environ.get("PET_MASTER_ADDR", ""), number(environ, "PET_MASTER_PORT")
    return site._replace(nodes=number(most, "PET_NNODES"), master_addr=address, master_port=port)


def sagemaker(environ: Environ) -> Site | None:
    hosts = tuple(re.findall(r'"([^"]+)"', environ.get("SM_HOSTS", "")))
    if len(hosts) < 2 or environ.get("SM_CURRENT_HOST") not in hosts:
        return None
    site = _among("SageMaker", hosts, hosts.index(environ["SM_CURRENT_HOST"]))
    address, port = environ.get("SM_MASTER_ADDR") or hosts[0], number(environ, "SM_MASTER_PORT")
    gpus = number(environ, "SM_NUM_GPUS")
    return site._replace(local_tasks=gpus or 1, master_addr=address, master_port=port)


def skypilot(environ: Environ) -> Site | None:
    hosts = tuple(environ.get("SKYPILOT_NODE_IPS", "").split())
    if len(hosts) < 2 or "SKYPILOT_NODE_RANK" not in environ:
        return None
    site = _among("SkyPilot", hosts, number(environ, "SKYPILOT_NODE_RANK"))
    return site._replace(local_tasks=number(environ, "SKYPILOT_NUM_GPUS_PER_NODE") or 1)


def _among(name: str, hosts: tuple[str, ...], node: int) -> Site:
    return Site(name, NODE, node=node, nodes=len(hosts), hosts=hosts, master_addr=hosts[0])


def by_hand(environ: Environ) -> Site | None:
    """All of env://'s variables, from a launcher that we do not know. Fewer are strays."""
    if not all(environ.get(name) for name in ("RANK", "WORLD_SIZE", *_MASTER)):
        return None
    row = Launcher("RANK and WORLD_SIZE", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    local_tasks = environ["WORLD_SIZE"] if "LOCAL_RANK" in environ else "1"
    known = {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": local_tasks, **environ}
    return row._replace(node="NODE_RANK", job=_MASTER, needs=_MASTER)(known)


def batch_shell(environ: Environ, machine: Machine) -> Site | None:
    """A job of a scheduler whose tasks we cannot start ourselves."""
    hosts = machine.batch_hosts
    if environ.get("FLUX_URI") and (nodes := machine.flux_nodes):
        line = f"flux run -N {nodes} -n {nodes} --exclusive -o gpu-affinity=off"
        return Site("Flux", ALLOCATION, nodes=nodes, launch_with=line)
    if environ.get("LSB_JOBID"):
        name, hosts = "LSF", tuple(environ.get("LSB_MCPU_HOSTS", "").split()[::2])
    elif environ.get("PBS_JOBID"):
        name = "PBS"
    elif environ.get("PE_HOSTFILE"):
        name = "Grid Engine"
    else:
        return None
    nodes = max(1, len(set(hosts)))
    line = f"mpirun -np {nodes} --map-by ppr:1:node --bind-to none"
    return Site(name, ALLOCATION, nodes=nodes, launch_with=line)
