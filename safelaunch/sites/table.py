"""Detectors for launchers, cloud platforms, and schedulers other than Slurm.

Each detector takes the environment and returns a `Site`, or None if its variables are not there.
`sites.detect` tries them in order. To support another launcher, add a row to `LAUNCHERS`.
"""

from __future__ import annotations

import math
import re
from typing import NamedTuple

from ..base.addresses import clean, is_loopback
from ..base.errors import Refusal
from ..base.types import Environ
from .machine import Machine
from .site import ALLOCATION, NODE, TASK, Site, joined, number

_MASTER = ("MASTER_ADDR", "MASTER_PORT")
# Each of these shows that an MPI launcher started us, even if no row of LAUNCHERS matches.
_MPI_RANK_VARIABLES = ("PALS_RANKID", "PMI_RANK", "PMI_ID", "OMPI_COMM_WORLD_RANK")


class Launcher(NamedTuple):
    """A launcher that starts several tasks, and the variables that give each task its place.

    `task` to `nodes` each name the variable for the `Site` field of the same name. They are empty
    if the launcher has no such variable.
    """

    name: str
    task: str
    tasks: str
    local_task: str
    local_tasks: str = ""
    node: str = ""
    nodes: str = ""
    job: tuple[str, ...] = ()  # variables whose values, taken together, no two launches can share
    needs: tuple[str, ...] = ()  # further variables that must be set for this row to match

    def __call__(self, environ: Environ) -> Site | None:
        """Return our place in the launch, or None if this launcher has not started us."""
        if not all(map(environ.get, (self.task, self.tasks, self.local_task, *self.needs))):
            return None
        task = number(environ, self.task)
        tasks = number(environ, self.tasks)
        if task >= tasks:
            raise Refusal(
                f"{self.task}={task} is not below {self.tasks}={tasks}; correct or unset them"
            )
        # What the launcher leaves out is worked out as if it filled the nodes evenly and in order.
        nodes = number(environ, self.nodes)
        local_tasks = number(environ, self.local_tasks) or math.ceil(tasks / (nodes or 1))
        launch_id = joined(environ, *self.job)
        return Site(
            self.name,
            TASK,
            task=task,
            tasks=tasks,
            local_task=number(environ, self.local_task),
            local_tasks=local_tasks,
            node=number(environ, self.node, default=task // local_tasks),
            nodes=nodes or math.ceil(tasks / local_tasks),
            job=f"{self.name} {launch_id}" if launch_id else "",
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
    """Detect a Kubeflow pod, by the PET_* variables that it sets for torchrun."""
    if not environ.get("PET_NNODES"):
        return None
    # torchrun reads PET_* itself, so an elastic range and PET_RDZV_* need no translation.
    most_nodes = {"PET_NNODES": environ["PET_NNODES"].rpartition(":")[2]}
    is_a_number = environ.get("PET_NPROC_PER_NODE", "").isdigit()
    return Site(
        "Kubeflow",
        NODE,
        local_tasks=number(environ, "PET_NPROC_PER_NODE") if is_a_number else 0,
        node=number(environ, "PET_NODE_RANK"),
        nodes=number(most_nodes, "PET_NNODES"),
        master_addr=environ.get("PET_MASTER_ADDR", ""),
        master_port=number(environ, "PET_MASTER_PORT"),
    )


def sagemaker(environ: Environ) -> Site | None:
    """Detect a SageMaker training job that has several hosts."""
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
    """Detect a SkyPilot task that has several nodes."""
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


_RANK_VARIABLES = Launcher(
    "RANK and WORLD_SIZE",
    task="RANK",
    tasks="WORLD_SIZE",
    local_task="LOCAL_RANK",
    local_tasks="LOCAL_WORLD_SIZE",
    node="NODE_RANK",
    nodes="AZUREML_NODE_COUNT",
    job=_MASTER,
    needs=_MASTER,
)


def from_rank_variables(environ: Environ) -> Site | None:
    """Detect torch's env:// variables, set by hand or by a launcher that we do not know.

    All four must be set. If only some are, they are taken to be left over from something else.
    """
    if not all(map(environ.get, ("RANK", "WORLD_SIZE", *_MASTER))):
        return None
    if "LOCAL_RANK" not in environ:
        return _RANK_VARIABLES({"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", **environ})
    site = _RANK_VARIABLES(environ)
    if not site:
        return None
    has_layout = environ.get("LOCAL_WORLD_SIZE") or environ.get("AZUREML_NODE_COUNT")
    master, _ = clean(environ["MASTER_ADDR"])
    if has_layout or site.tasks == 1 or is_loopback(master):
        return site
    if site.node:  # The tasks on the nodes before this one show how many each node has.
        per_node = (site.task - site.local_task) // site.node
        if per_node:
            site = site._replace(local_tasks=per_node, nodes=math.ceil(site.tasks / per_node))
    return site._replace(guessed_nodes=True, guessed_local_tasks=True)


def unknown_launcher(environ: Environ) -> Site | None:
    """Detect an MPI launcher that has given us a rank, but too little else to place us.

    The site is named after the variable that was found. `plan/` refuses to start on it.
    """
    variable = next(filter(environ.get, _MPI_RANK_VARIABLES), "")
    if not variable or environ.get("PMI_SIZE") == "1":
        return None
    return Site(variable, TASK, tasks=0)


def batch_shell(environ: Environ, machine: Machine) -> Site | None:
    """Detect the shell of a Flux, LSF, PBS or Grid Engine job, whose tasks we cannot start."""
    hosts = machine.batch_hosts
    if environ.get("FLUX_URI") and machine.flux_nodes:
        nodes = machine.flux_nodes
        return Site(
            "Flux",
            ALLOCATION,
            nodes=nodes,
            launch_with=f"flux run -N {nodes} -n {nodes} --exclusive -o gpu-affinity=off",
        )
    if environ.get("LSB_JOBID"):
        name = "LSF"
        hosts = tuple(environ.get("LSB_MCPU_HOSTS", "").split()[::2])  # "HOST CPUS HOST CPUS ..."
    elif environ.get("PBS_JOBID"):
        name = "PBS"
    elif environ.get("PE_HOSTFILE"):
        name = "Grid Engine"
    else:
        return None
    nodes = max(1, len(set(hosts)))
    # MPICH accepts Open MPI's options, but then puts every task on the first host.
    one_each = "-ppn 1" if machine.has_hydra else "--map-by ppr:1:node --bind-to none"
    return Site(name, ALLOCATION, nodes=nodes, launch_with=f"mpirun -np {nodes} {one_each}")


def one_cloud_host(environ: Environ) -> Site | None:
    """Detect a SageMaker or SkyPilot job on a single host.

    It is treated as a plain machine, and so runs one process by default. Its number of GPUs is
    kept, so that a note can suggest `--devices auto`.
    """
    gpus = number(environ, "SM_NUM_GPUS") or number(environ, "SKYPILOT_NUM_GPUS_PER_NODE")
    return Site(gpus=gpus) if gpus else None
