"""Launchers, clouds and schedulers other than Slurm: a row for each."""

from __future__ import annotations

import re
from typing import NamedTuple

from ..base.addresses import clean, is_loopback
from ..base.errors import Refusal
from ..base.types import Environ
from .machine import Machine
from .site import ALLOCATION, NODE, TASK, Site, joined, number

_MASTER = ("MASTER_ADDR", "MASTER_PORT")
_WITHOUT_A_SIZE = ("PALS_RANKID", "PMI_RANK", "PMI_ID", "OMPI_COMM_WORLD_RANK")


class Launcher(NamedTuple):
    """A launcher that starts copies, and the variables by which it tells each its place."""

    name: str
    task: str
    tasks: str
    local_task: str
    local_tasks: str = ""
    node: str = ""
    nodes: str = ""
    job: tuple[str, ...] = ()  # Only those that no two launches can share belong here.
    needs: tuple[str, ...] = ()

    def __call__(self, environ: Environ) -> Site | None:
        if not all(map(environ.get, (self.task, self.tasks, self.local_task, *self.needs))):
            return None
        task = number(environ, self.task)
        tasks = number(environ, self.tasks)
        if task >= tasks:
            raise Refusal(f"{self.task}={task} is not below {self.tasks}={tasks}; correct them")
        nodes = number(environ, self.nodes)
        local_tasks = number(environ, self.local_tasks) or -(-tasks // (nodes or 1))
        return Site(
            self.name,
            TASK,
            task,
            tasks,
            number(environ, self.local_task),
            local_tasks,
            node=number(environ, self.node, task // local_tasks),
            nodes=nodes or -(-tasks // local_tasks),
            job=f"{self.name} {name}" if (name := joined(environ, *self.job)) else "",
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
             "MV2_COMM_WORLD_LOCAL_SIZE", job=("MPIRUN_ID", "MPIRUN_HOST", "PMI_KVSNAME")),
    Launcher("MPICH", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS",
             job=("PMI_KVSNAME", "I_MPI_HYDRA_UUID")),
    Launcher("Cray PALS", "PALS_RANKID", "PMI_SIZE", "PALS_LOCAL_RANKID", "PMI_LOCAL_SIZE",
             "PALS_NODEID", job=("PALS_APID",), needs=("PMI_LOCAL_SIZE",)),
    Launcher("Cray PALS", "PALS_RANKID", "WORLD_SIZE", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE",
             "PALS_NODEID", job=("PALS_APID",), needs=("PALS_LOCAL_SIZE",)),
    Launcher("LSF", "JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE", "JSM_NAMESPACE_LOCAL_RANK",
             "JSM_NAMESPACE_LOCAL_SIZE", job=("PMIX_NAMESPACE",)),
)
# fmt: on


def kubeflow(environ: Environ) -> Site | None:
    if not environ.get("PET_NNODES"):
        return None
    # torchrun reads PET_* itself, so an elastic range and PET_RDZV_* need no translation.
    most = {"PET_NNODES": environ["PET_NNODES"].rpartition(":")[2]}
    is_a_number = environ.get("PET_NPROC_PER_NODE", "").isdigit()
    return Site(
        "Kubeflow",
        NODE,
        local_tasks=number(environ, "PET_NPROC_PER_NODE") if is_a_number else 0,
        node=number(environ, "PET_NODE_RANK"),
        nodes=number(most, "PET_NNODES"),
        master_addr=environ.get("PET_MASTER_ADDR", ""),
        master_port=number(environ, "PET_MASTER_PORT"),
    )


def sagemaker(environ: Environ) -> Site | None:
    hosts = tuple(re.findall(r'"([^"]+)"', environ.get("SM_HOSTS", "")))
    if len(hosts) < 2 or environ.get("SM_CURRENT_HOST") not in hosts:
        return None
    return Site(
        "SageMaker",
        NODE,
        local_tasks=number(environ, "SM_NUM_GPUS") or 1,
        node=hosts.index(environ["SM_CURRENT_HOST"]),
        nodes=len(hosts),
        hosts=hosts,
        master_addr=environ.get("SM_MASTER_ADDR") or hosts[0],
        master_port=number(environ, "SM_MASTER_PORT"),
    )


def skypilot(environ: Environ) -> Site | None:
    hosts = tuple(environ.get("SKYPILOT_NODE_IPS", "").split())
    if len(hosts) < 2 or "SKYPILOT_NODE_RANK" not in environ:
        return None
    return Site(
        "SkyPilot",
        NODE,
        local_tasks=number(environ, "SKYPILOT_NUM_GPUS_PER_NODE") or 1,
        node=number(environ, "SKYPILOT_NODE_RANK"),
        nodes=len(hosts),
        hosts=hosts,
        master_addr=hosts[0],
    )


def by_hand(environ: Environ) -> Site | None:
    """All of env://'s variables, from a launcher that we do not know. Fewer are strays."""
    if not all(map(environ.get, ("RANK", "WORLD_SIZE", *_MASTER))):
        return None
    row = Launcher(
        "RANK and WORLD_SIZE",
        "RANK",
        "WORLD_SIZE",
        "LOCAL_RANK",
        "LOCAL_WORLD_SIZE",
        node="NODE_RANK",
        nodes="AZUREML_NODE_COUNT",
        job=_MASTER,
        needs=_MASTER,
    )
    if "LOCAL_RANK" not in environ:
        return row({"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", **environ})
    site = row(environ)
    is_told = environ.get("LOCAL_WORLD_SIZE") or environ.get("AZUREML_NODE_COUNT")
    if not site or is_told or site.tasks == 1 or is_loopback(clean(environ["MASTER_ADDR"])[0]):
        return site
    if site.node and (each := (site.task - site.local_task) // site.node):
        site = site._replace(local_tasks=each, nodes=-(-site.tasks // each))
    return site._replace(guessed_nodes=True, guessed_local_tasks=True)


def unknown_launcher(environ: Environ) -> Site | None:
    """It has told this copy its number, and not enough besides."""
    name = next(filter(environ.get, _WITHOUT_A_SIZE), "")
    return Site(name, TASK, tasks=0) if name and environ.get("PMI_SIZE") != "1" else None


def batch_shell(environ: Environ, machine: Machine) -> Site | None:
    """A job of a scheduler whose tasks we cannot start ourselves."""
    hosts = machine.batch_hosts
    if environ.get("FLUX_URI") and (nodes := machine.flux_nodes):
        return Site(
            "Flux",
            ALLOCATION,
            nodes=nodes,
            launch_with=f"flux run -N {nodes} -n {nodes} --exclusive -o gpu-affinity=off",
        )
    if environ.get("LSB_JOBID"):
        name = "LSF"
        hosts = tuple(environ.get("LSB_MCPU_HOSTS", "").split()[::2])
    elif environ.get("PBS_JOBID"):
        name = "PBS"
    elif environ.get("PE_HOSTFILE"):
        name = "Grid Engine"
    else:
        return None
    nodes = max(1, len(set(hosts)))
    # MPICH accepts Open MPI's words, and then puts every copy on the first host.
    one_each = "-ppn 1" if machine.has_hydra else "--map-by ppr:1:node --bind-to none"
    return Site(name, ALLOCATION, nodes=nodes, launch_with=f"mpirun -np {nodes} {one_each}")


def one_cloud_host(environ: Environ) -> Site | None:
    """It runs one process, as any machine does. Its GPUs are kept so that we can say so."""
    gpus = number(environ, "SM_NUM_GPUS") or number(environ, "SKYPILOT_NUM_GPUS_PER_NODE")
    return Site(gpus=gpus) if gpus else None
