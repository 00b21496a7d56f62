"""What probably happened, and what to do. `likely` marks a guess."""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable
from typing import NamedTuple

from ..base import words
from ..judge import collectives, stacks
from ..model.evidence import WAITING, Evidence, Rank
from ..model.verdict import Detail, Verdict
from . import hints
from .hints import Advice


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
    def all_are_joining(self) -> bool:
        return all(rank.condition.inside == stacks.RENDEZVOUS for rank in self.evidence.live)

    def command(self, options: str = "") -> str:
        """The user's command, less the --devices that we read after the script."""
        typed, size = list(self.typed), len(self.devices_words)
        for at in reversed(range(len(typed) if size else 0)):
            if tuple(typed[at : at + size]) == self.devices_words:
                del typed[at : at + size]
                break
        return " ".join(filter(None, ("safelaunch", options, shlex.join(typed)))).replace("\n", " ")


def _mismatch(case: Case) -> Advice:
    culprit, detail = case.culprits[0], case.verdict.detail
    stack, waiting = culprit.condition.stack, case.evidence.having(WAITING)
    if known := hints.find(hints.HIDDEN_COLLECTIVES, stack, culprit.condition.issued_at):
        return known
    if detail is Detail.CALL_SIZE:
        return Advice(
            "the ranks reduce tensors of different shapes or types, or one has skipped a call.",
            "pad the tensors to one shape, and let every rank make every call.",
        )
    if detail is Detail.CALL_GROUP:
        return Advice(
            "the ranks use their process groups in different orders.",
            "issue collectives in one order on every rank, on every branch.",
        )
    all_send = {rank.condition.inside for rank in waiting} <= stacks.POINT_TO_POINT
    if all_send and not collectives.oldest_call(culprit):
        return Advice(
            "each waits for a message, or a receiver, that the other has not got to.",
            "let one side send first, and check peers and tags; or use batch_isend_irecv.",
        )
    training = [r for r in waiting if r.condition.inside in (stacks.BACKWARD, stacks.DDP)]
    guarded = any("guarded" in frame.marks for frame in (*stack, *culprit.condition.issued_at))
    if training and not guarded:
        who = words.ranks_that(case.verdict.culprits, "has", "have")
        more, fewer = "more batches than the others", "fewer batches, or skipped one"
        return Advice(
            f"{who} {more if culprit in training else fewer}.",
            "give every rank the same number of batches, and skip a batch on all or on none; "
            "or train inside model.join().",
        )
    return Advice(
        f"{words.ranks(case.verdict.culprits)} took a branch that the others did not.",
        "make every rank issue the same collectives in the same order. If a branch depends on "
        "a rank's own data, all_reduce the decision first.",
    )


def _transport(case: Case) -> Advice:
    doctor = "and run `safelaunch doctor`, which also tests GPU peer-to-peer, the IOMMU and ACS."
    if case.all_are_joining:
        return Advice(
            "the ranks cannot connect to one another; no rank is at fault.",
            "check firewalls, name the interface in GLOO_SOCKET_IFNAME or NCCL_SOCKET_IFNAME, "
            + doctor,
        )
    if all(rank.record and rank.record.only_gloo for rank in case.evidence.live):
        return Advice(
            "the network between the ranks drops their packets; no rank is at fault.",
            "check links and firewalls, name the interface in GLOO_SOCKET_IFNAME (for NCCL, "
            f"NCCL_SOCKET_IFNAME), {doctor}",
        )
    return Advice(
        "the path between the GPUs does not carry data, or a kernel before the call never ends. "
        "Peer-to-peer hangs where the IOMMU or PCIe ACS is on.",
        "run `safelaunch doctor`. Try --env NCCL_P2P_DISABLE=1; if that env_fixes it, turn off the "
        "IOMMU (or boot with iommu=pt) and ACS. Across nodes, set NCCL_SOCKET_IFNAME to the "
        "interface that joins them.",
    )


def _blocked(case: Case) -> Advice:
    fix = "see what that line waits for. If the wait is meant, raise --stall-timeout."
    return hints.find(hints.BLOCKERS, case.culprits[0].condition.stack) or Advice(fix=fix)


def _loader(case: Case) -> Advice:
    worker = case.culprits[0].condition.worker
    if not worker or re.search("(?i)lock|mutex|acquire|logging", hints.sketch(worker)):
        return Advice(
            "the worker was forked while a lock was held, and its copy is never released.",
            'pass multiprocessing_context="spawn" to the DataLoader, or create the lock in the '
            "worker. num_workers=0 tells whether that is the cause.",
        )
    fix = "see what the worker's line waits for; give the DataLoader a timeout."
    return hints.find(hints.BLOCKERS, worker) or Advice(fix=fix)


def _crashed(case: Case) -> Advice:
    condition = case.culprits[0].condition
    text = condition.error.text if condition.error else ""
    if condition.out_of_memory:
        fix = "ask for more memory (#SBATCH --mem), or use fewer loader workers or smaller batches."
        return Advice(fix=fix)
    if condition.code == -9:
        note = "the cgroup counted no kill for memory, so see who else sends SIGKILL"
        return Advice(note=f"{note}: a person, a scheduler.")
    if "your machine only has" in text or "invalid device ordinal" in text:
        return Advice(
            "each task sees only its own GPU, as with --gpus-per-task.",
            "ask for GPUs by node (#SBATCH --gpus-per-node), or add --gpu-bind=none.",
        )
    if case.devices_words and not condition.join and (condition.code or 0) > 0:
        flag = " ".join(case.devices_words)
        fix = f"if the script does not take {flag}, put it before the script:"
        return Advice(fix=fix, to_copy=(case.command(flag),))
    return Advice()


def _shape(case: Case) -> Advice:
    launch, ranks = case.evidence.launch, case.evidence.ranks
    shape = next((rank.condition.shape for rank in ranks if rank.condition.shape), None)
    if not shape or any(rank.condition.own_group for rank in ranks):
        fix = "let the script start its ranks, and safelaunch supervise them:"
        return Advice(fix=fix, to_copy=(case.command(),))
    fits = f"devices={launch.devices}, num_nodes={launch.nodes}"
    other = f"or leave devices and num_nodes out of the {shape.maker}, which then gets {fits}."
    advice = Advice(other_fix=other if launch.is_even else "")
    if launch.slurm:
        header = [f"#SBATCH --nodes={shape.nodes}", f"#SBATCH --ntasks-per-node={shape.devices}"]
        if launch.gpus:
            header.append(f"#SBATCH --gpus-per-node={shape.devices}")
        return advice._replace(fix="ask for what the script wants:", to_copy=tuple(header))
    nodes = f" --nodes {shape.nodes}" if shape.nodes > 1 else ""
    command = case.command(f"--devices {shape.devices}{nodes}")
    return advice._replace(fix="launch what the script wants:", to_copy=(command,))


def _alone(case: Case) -> Advice:
    return Advice(
        "the script says devices=1, or names a single-device strategy.",
        f"leave devices out, or set devices={case.evidence.launch.devices}. For one process:",
        to_copy=(case.command(),),
    )


def _missing(case: Case) -> Advice:
    launch, ranks = case.evidence.launch, case.evidence.ranks
    if any(rank.condition.inside == stacks.AGENT for rank in ranks):
        each = "each with its own --node-rank and the same --master-addr"
        return Advice(fix=f"run the same line on every node, {each}.")
    world = max(rank.condition.join.world for rank in ranks if rank.condition.join)
    return Advice(
        "the script names a world size of its own, or some ranks were never started.",
        "let init_process_group read WORLD_SIZE, or start that many:",
        to_copy=(case.command(f"--devices {world // max(launch.nodes, 1)}"),),
    )


def _settings(case: Case) -> Advice:
    fix = "let init_process_group read RANK, WORLD_SIZE and MASTER_* as they were launched."
    if case.verdict.detail is Detail.DEBUG_LEVEL:
        fix = "set it for all ranks, before they start: --env TORCH_DISTRIBUTED_DEBUG=DETAIL."
    return Advice(fix=fix)


_BY_CAUSE: dict[str | None, Advice | Callable[[Case], Advice]] = {
    "collective-mismatch": _mismatch,
    "transport-stuck": _transport,
    "rank-blocked": _blocked,
    "loader-stuck": _loader,
    "rank-crashed": _crashed,
    "wrong-shape": _shape,
    "ranks-alone": _alone,
    "missing-ranks": _missing,
    "settings-differ": _settings,
    "unreachable-master": Advice(
        fix="use an address of rank 0's node that every node can reach (--master-addr), open its "
        "port in the firewall, and do not set MASTER_ADDR in the script."
    ),
    "rank-stopped": Advice(
        fix="if it was stopped, find what sends SIGSTOP. Uninterruptible sleep means a hung mount "
        "or driver: see dmesg on that node."
    ),
    "stuck-exiting": Advice(
        "its clean-up waits for a thread, process or collective that nothing will finish.",
        "mend the error, if there is one; stop helpers before joining them, and call no "
        "collective in `finally`.",
    ),
    "rank-left": Advice(
        "it decided by itself to stop, on its own loss or an empty shard.",
        "let all ranks decide together: all_reduce the flag, and give each the same number of "
        "steps.",
    ),
    "node-lost": Advice(
        fix="check that node's network, memory and dmesg; with Slurm, --exclude it."
    ),
    "no-progress": Advice(fix="if that work is meant to take so long, raise --progress-timeout."),
}


def advise(case: Case) -> Advice:
    found = _BY_CAUSE.get(case.verdict.cause, Advice())
    advice = found if isinstance(found, Advice) else found(case)
    needs_records = case.verdict.cause in ("collective-mismatch", "transport-stuck", "unknown")
    has_records = any(rank.record for rank in case.evidence.ranks)
    if (
        needs_records
        and not has_records
        and case.evidence.launch.probed
        and not case.all_are_joining
    ):
        note = "this torch gave no Flight Recorder data, so this rests on stacks alone."
        return advice._replace(note=note)
    return advice
