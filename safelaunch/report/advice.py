"""What probably happened, and what to do. `likely` marks a guess."""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable
from typing import NamedTuple

from ..base import words
from ..judge import collectives, stacks
from ..judge.verdict import Verdict
from ..model.evidence import WAITING, Evidence, Rank
from . import hints


class Case(NamedTuple):
    verdict: Verdict
    evidence: Evidence
    typed: tuple[str, ...] = ()  # the script and its arguments
    devices_words: tuple[str, ...] = ()

    @property
    def culprits(self) -> list[Rank]:
        blamed = set(self.verdict.culprits)
        return [rank for rank in self.evidence.ranks if rank.number in blamed]

    @property
    def who(self) -> str:
        return words.ranks(self.verdict.culprits)

    @property
    def all_are_joining(self) -> bool:
        return all(rank.condition.inside == stacks.RENDEZVOUS for rank in self.evidence.live)

    def line(self, options: str = "") -> str:
        """The user's command, less the --devices that we read after the script."""
        typed, size = list(self.typed), len(self.devices_words)
        for at in reversed(range(len(typed) if size else 0)):
            if tuple(typed[at : at + size]) == self.devices_words:
                del typed[at : at + size]
                break
        return " ".join(filter(None, ("safelaunch", options, shlex.join(typed)))).replace("\n", " ")


def _mismatch(case: Case) -> list[str]:
    culprit = case.culprits[0]
    stack, waiting = culprit.condition.stack, case.evidence.having(WAITING)
    if known := hints.find(hints.HIDDEN_COLLECTIVES, stack, culprit.condition.issued_at):
        return known
    if " bytes" in case.verdict.summary:
        return [
            "likely: the ranks reduce tensors of different shapes or types, or one has "
            "skipped a call.",
            "fix: pad the tensors to one shape, and let every rank make every call.",
        ]
    if " on group " in case.verdict.summary:
        return [
            "likely: the ranks use their process groups in different orders.",
            "fix: issue collectives in one order on every rank, on every branch.",
        ]
    if {rank.condition.inside for rank in waiting} <= {
        "send",
        "recv",
        stacks.WAIT,
    } and not collectives.oldest_call(culprit):
        return [
            "likely: each waits for a message, or a receiver, that the other has not got to.",
            "fix: let one side send first, and check peers and tags; or use batch_isend_irecv.",
        ]
    training = [r for r in waiting if r.condition.inside in (stacks.BACKWARD, stacks.DDP)]
    guarded = any("guarded" in frame.marks for frame in (*stack, *culprit.condition.issued_at))
    if training and not guarded:
        more = (
            "more batches than the others"
            if culprit in training
            else "fewer batches, or skipped one"
        )
        return [
            f"likely: {case.who} {'has' if len(case.culprits) == 1 else 'have'} {more}.",
            "fix: give every rank the same number of batches, and skip a batch on all or on none; "
            "or train inside model.join().",
        ]
    return [
        f"likely: {case.who} took a branch that the others did not.",
        "fix: make every rank issue the same collectives in the same order. If a branch depends on "
        "a rank's own data, all_reduce the decision first.",
    ]


def _transport(case: Case) -> list[str]:
    if case.all_are_joining:
        return [
            "likely: the ranks cannot connect to one another; no rank is at fault.",
            "fix: check firewalls, name the interface in GLOO_SOCKET_IFNAME or NCCL_SOCKET_IFNAME, "
            "and run `safelaunch doctor`, which also tests GPU peer-to-peer, the IOMMU and ACS.",
        ]
    if all(rank.record and rank.record.only_gloo for rank in case.evidence.live):
        return [
            "likely: the network between the ranks drops their packets; no rank is at fault.",
            "fix: check links and firewalls, name the interface in GLOO_SOCKET_IFNAME (for NCCL, "
            "NCCL_SOCKET_IFNAME), and run `safelaunch doctor`, which also tests GPU peer-to-peer, "
            "the IOMMU and ACS.",
        ]
    return [
        "likely: the path between the GPUs does not carry data, or a kernel before the call never "
        "ends. Peer-to-peer hangs where the IOMMU or PCIe ACS is on.",
        "fix: run `safelaunch doctor`. Try --env NCCL_P2P_DISABLE=1; if that cures it, "
        "turn off the "
        "IOMMU (or boot with iommu=pt) and ACS. Across nodes, set NCCL_SOCKET_IFNAME to the "
        "interface that joins them.",
    ]


def _blocked(case: Case) -> list[str]:
    return hints.find(hints.BLOCKERS, case.culprits[0].condition.stack) or [
        "fix: see what that line waits for. If the wait is meant, raise --stall-timeout."
    ]


def _loader(case: Case) -> list[str]:
    worker = case.culprits[0].condition.worker
    if not worker or re.search("(?i)lock|mutex|acquire|logging", hints.sketch(worker)):
        return [
            "likely: the worker was forked while a lock was held, and its copy is never released.",
            'fix: pass multiprocessing_context="spawn" to the DataLoader, or create the '
            "lock in the "
            "worker. num_workers=0 tells whether that is the cause.",
        ]
    return hints.find(hints.BLOCKERS, worker) or [
        "fix: see what the worker's line waits for; give the DataLoader a timeout."
    ]


def _crashed(case: Case) -> list[str]:
    condition = case.culprits[0].condition
    text = condition.error.text if condition.error else ""
    if condition.out_of_memory:
        return [
            "fix: ask for more memory (#SBATCH --mem), or use fewer loader workers or "
            "smaller batches."
        ]
    if condition.code == -9:
        return [
            "note: the cgroup counted no kill for memory, so see who else sends SIGKILL: a "
            "person, a scheduler."
        ]
    if "your machine only has" in text or "invalid device ordinal" in text:
        return [
            "likely: each task sees only its own GPU, as with --gpus-per-task.",
            "fix: ask for GPUs by node (#SBATCH --gpus-per-node), or add --gpu-bind=none.",
        ]
    if case.devices_words and not condition.join and (condition.code or 0) > 0:
        flag = " ".join(case.devices_words)
        return [
            f"fix: if the script does not take {flag}, put it before the script:\n{case.line(flag)}"
        ]
    return []


def _shape(case: Case) -> list[str]:
    launch = case.evidence.launch
    shape = next(
        (rank.condition.shape for rank in case.evidence.ranks if rank.condition.shape), None
    )
    if not shape or any(rank.condition.own_group for rank in case.evidence.ranks):
        return [
            f"fix: let the script start its ranks, and safelaunch supervise them:\n{case.line()}"
        ]
    fits = f"devices={launch.devices}, num_nodes={launch.nodes}"
    own = f"or leave devices and num_nodes out of the {shape.maker}, which then gets {fits}."
    even = launch.devices * launch.nodes == launch.world
    if launch.slurm:
        header = f"#SBATCH --nodes={shape.nodes}\n#SBATCH --ntasks-per-node={shape.devices}"
        header += f"\n#SBATCH --gpus-per-node={shape.devices}" * bool(launch.gpus)
        return [
            f"fix: ask for what the script wants:\n{header}",
            *([f"fix: {own}"] if even else []),
        ]
    nodes = f" --nodes {shape.nodes}" * (shape.nodes > 1)
    line = case.line(f"--devices {shape.devices}{nodes}")
    return [f"fix: launch what the script wants:\n{line}", *([f"fix: {own}"] if even else [])]


def _alone(case: Case) -> list[str]:
    return [
        "likely: the script says devices=1, or names a single-device strategy.",
        f"fix: leave devices out, or set devices={case.evidence.launch.devices}. For one "
        f"process:\n{case.line()}",
    ]


def _missing(case: Case) -> list[str]:
    launch = case.evidence.launch
    if any(rank.condition.inside == stacks.AGENT for rank in case.evidence.ranks):
        return [
            "fix: run the same line on every node, each with its own --node-rank and the "
            "same --master-addr."
        ]
    worlds = [rank.condition.join.world for rank in case.evidence.ranks if rank.condition.join]
    line = case.line(f"--devices {max(worlds) // max(launch.nodes, 1)}")
    return [
        "likely: the script names a world size of its own, or some ranks were never started.",
        f"fix: let init_process_group read WORLD_SIZE, or start that many:\n{line}",
    ]


def _settings(case: Case) -> list[str]:
    if "DEBUG" in case.verdict.summary:
        return [
            "fix: set it for all ranks, before they start: --env TORCH_DISTRIBUTED_DEBUG=DETAIL."
        ]
    return ["fix: let init_process_group read RANK, WORLD_SIZE and MASTER_* as they were launched."]


def _fixed(*advice: str) -> Callable[[Case], list[str]]:
    return lambda _: list(advice)


_BY_CAUSE: dict[str | None, Callable[[Case], list[str]]] = {
    "collective-mismatch": _mismatch,
    "transport-stuck": _transport,
    "rank-blocked": _blocked,
    "loader-stuck": _loader,
    "rank-crashed": _crashed,
    "wrong-shape": _shape,
    "ranks-alone": _alone,
    "missing-ranks": _missing,
    "settings-differ": _settings,
    "unreachable-master": _fixed(
        "fix: use an address of rank 0's node that every node can reach (--master-addr), open its "
        "port in the firewall, and do not set MASTER_ADDR in the script."
    ),
    "rank-stopped": _fixed(
        "fix: if it was stopped, find what sends SIGSTOP. Uninterruptible sleep means a hung mount "
        "or driver: see dmesg on that node."
    ),
    "stuck-exiting": _fixed(
        "likely: its clean-up waits for a thread, process or collective that nothing will finish.",
        "fix: mend the error, if there is one; stop helpers before joining them, and call no "
        "collective in `finally`.",
    ),
    "rank-left": _fixed(
        "likely: it decided by itself to stop, on its own loss or an empty shard.",
        "fix: let all ranks decide together: all_reduce the flag, and give each the same "
        "number of steps.",
    ),
    "node-lost": _fixed(
        "fix: check that node's network, memory and dmesg; with Slurm, --exclude it."
    ),
    "no-progress": _fixed("fix: if that work is meant to take so long, raise --progress-timeout."),
}


def advise(case: Case) -> list[str]:
    advice = _BY_CAUSE.get(case.verdict.cause, _fixed())(case)
    if case.verdict.cause in ("collective-mismatch", "transport-stuck", "unknown"):
        has_records = any(rank.record for rank in case.evidence.ranks)
        if case.evidence.launch.probed and not has_records and not case.all_are_joining:
            advice.append(
                "note: this torch gave no Flight Recorder data, so this rests on stacks alone."
            )
    return advice
