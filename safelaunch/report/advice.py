"""What probably happened, and what to do. `likely` marks a guess."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

from ..base import words
from ..explain import faults, mismatch, parting, stalls
from ..model import Awaited, Detail, Stack, numbers, torch_calls
from . import hints, mismatches
from .case import Advice, Case


def _known(table: Sequence[hints.Hint], *several: Stack) -> Advice | None:
    found = hints.find(table, *several)
    return Advice(*found) if found else None


# fmt: off
ALWAYS: dict[str | None, Advice] = {
    "unreachable-master": Advice(
        fix="use an address of rank 0's node that every node can reach (--master-addr), open its "
        "port in the firewall, and do not set MASTER_ADDR in the script."),
    "rank-stopped": Advice(
        fix="if it was stopped, find what sends SIGSTOP. Uninterruptible sleep means a hung mount "
        "or driver: see dmesg on that node."),
    "stuck-exiting": Advice(
        "its clean-up waits for a thread, process or collective that nothing will finish.",
        "mend the error, if there is one; stop helpers before joining them, and call no "
        "collective in `finally`."),
    "node-lost": Advice(
        fix="check that node's network, memory and dmesg; with Slurm, --exclude it."),
}
# fmt: on


def _gpu_fault(case: Case) -> Advice:
    fault, host = case.culprit.condition.gpu_fault, case.culprit.host
    assert fault
    if fault.xid == faults.EITHERS_XID and not faults.is_hardwares(fault):
        fix = "run again with --env CUDA_LAUNCH_BLOCKING=1, which shows a kernel that has a bug."
        return Advice(fix=fix, other_fix=f"if only {host} fails so, have that GPU reset.")
    if not faults.is_hardwares(fault):
        likely = (
            f"a kernel has a bug, such as an index out of range: Xid {fault.xid} is seldom the "
        )
        fix = "run again with --env CUDA_LAUNCH_BLOCKING=1, which shows the line."
        return Advice(f"{likely}hardware's fault.", fix)
    fix = f"run without {host} (with Slurm, --exclude it), and give its administrator this report"
    return Advice(fix=f"{fix}; dmesg there has the details.", note=f"the GPU is {fault.uuid}.")


def _transport(case: Case) -> Advice:
    doctor = "and run `safelaunch doctor`, which also tests GPU peer-to-peer, the IOMMU and ACS."
    if case.all_are_joining:
        likely = "the ranks cannot connect to one another; no rank is at fault."
        fix = "check firewalls, name the interface in GLOO_SOCKET_IFNAME or NCCL_SOCKET_IFNAME"
        return Advice(likely, f"{fix}, {doctor}")
    call = mismatch.oldest_call(case.verdict.subjects[0])
    if call and call.family in ("broadcast", "reduce", "gather", "scatter", "alltoall"):
        fix = "check that every rank passes the same src or dst, and splits that fit: torch records"
        return Advice(fix=f"{fix} neither. If they do, check the network {doctor}")
    if all(rank.record.is_whole and not rank.condition.uses_nccl for rank in case.evidence.live):
        likely = "the network between the ranks drops their packets; no rank is at fault."
        fix = "check links and firewalls, name the interface in GLOO_SOCKET_IFNAME"
        return Advice(likely, f"{fix} (for NCCL, NCCL_SOCKET_IFNAME), {doctor}")
    return Advice(
        "the path between the GPUs does not carry data, or a kernel before the call never ends. "
        "Peer-to-peer hangs where the IOMMU or PCIe ACS is on.",
        "run `safelaunch doctor`. Try --env NCCL_P2P_DISABLE=1; if that cures it, turn off the "
        "IOMMU (or boot with iommu=pt) and ACS. Across nodes, set NCCL_SOCKET_IFNAME to the "
        "interface that joins them.",
    )


def _blocked(case: Case) -> Advice:
    fix = "see what that line waits for. If the wait is meant, raise --stall-timeout."
    condition, callback = case.culprit.condition, stalls.callback_of(case.culprit)
    if case.verdict.detail is Detail.IN_CALLBACK and torch_calls.distributed_call(callback):
        return Advice(
            "the callback waits for a collective while it holds one of gloo's few threads. Either "
            "no thread is left to run that collective, or the other ranks do not call it.",
            "call it outside the callback, on every rank.",
        )
    if case.verdict.detail is Detail.IN_CALLBACK:
        likely = "a collective is not over until its Future's callback returns, and this one waits."
        return Advice(likely, "hand slow work to a thread or queue that never blocks the callback.")
    if holder := condition.wait.holder:
        return Advice(fix=f"see why pid {holder} keeps the lock; hold none across a collective.")
    helper = next(iter(stalls.telling_helpers(case.culprit)), None)
    if helper and helper.communicates and helper.is_awaited:
        likely = "its thread waits in a collective that the other ranks have not called."
        alone = Advice(likely, "make that call on every rank of its group.")
        return _known(hints.HIDDEN_COLLECTIVES, helper.stack) or alone
    if helper and helper.is_forked and helper.wait is Awaited.LOCK:
        return Advice(
            "the child was forked after its parent had started threads, such as OpenMP's, or "
            "while one held a lock. It waits for threads that it does not have.",
            'start it with multiprocessing.get_context("spawn"), or fork before torch computes '
            "anything. For OpenMP, torch.set_num_threads(1) in the child also does.",
        )
    # The text of the line is a guess, and must not contradict what the kernel shows.
    if condition.wait.kind is Awaited.ANSWER:
        return Advice(*hints.SILENT_PEER[1:])
    stuck = helper.stack if helper and (helper.is_awaited or helper.pid) else ()
    return (
        _known(hints.BLOCKERS, stuck) or _known(hints.BLOCKERS, condition.stack) or Advice(fix=fix)
    )


def _loader(case: Case) -> Advice:
    worker = case.culprit.condition.worker
    if not worker or re.search("(?i)lock|mutex|acquire|logging", hints.sketch(worker)):
        return Advice(
            "the worker was forked while a lock was held, and its copy is never released.",
            'pass multiprocessing_context="spawn" to the DataLoader, or create the lock in the '
            "worker. num_workers=0 tells whether that is the cause.",
        )
    fix = "see what the worker's line waits for; give the DataLoader a timeout."
    return _known(hints.BLOCKERS, worker) or Advice(fix=fix)


def _crashed(case: Case) -> Advice:
    if case.verdict.detail is Detail.KEPT_PEERS_WAITING:
        fix = "see why that line takes so long. If that is meant, give init_process_group a longer"
        return Advice(fix=f"{fix} timeout.")
    condition = case.culprit.condition
    text = condition.error.text if condition.error else ""
    if condition.out_of_memory:
        fix = "ask for more memory (#SBATCH --mem), or use fewer loader workers or smaller batches."
        return Advice(fix=fix)
    if condition.code == -9:
        note = "the cgroup counted no kill for memory, so see who else sends SIGKILL"
        return Advice(note=f"{note}: a person, a scheduler.")
    if "your machine only has" in text or "invalid device ordinal" in text:
        fix = "ask for GPUs by node (#SBATCH --gpus-per-node), or add --gpu-bind=none."
        return Advice("each task sees only its own GPU, as with --gpus-per-task.", fix)
    if condition.error and (known := hints.for_error(condition.error)):
        return Advice(*known)
    # A parser exits by itself. Any other error is about the flag only if it says so.
    lines = "".join(frame.text for frame in condition.error.stack) if condition.error else ""
    is_a_parsers = not condition.error or condition.error.type == "SystemExit" or "argv" in lines
    may_be_the_flag = (is_a_parsers and not condition.join) or "devices" in text
    if case.devices_words and may_be_the_flag and (condition.code or 0) > 0:
        flag = " ".join(case.devices_words)
        fix = f"if the script does not take {flag}, put it before the script:"
        return Advice(fix=fix, to_copy=(case.command(flag),))
    return Advice()


def _left(case: Case) -> Advice:
    errors = [rank.condition.error for rank in case.evidence.ranks if rank.condition.error]
    if 0 in case.verdict.culprits and any(
        _is_of_a_store(error.type, error.text) for error in errors
    ):
        return Advice(
            "rank 0 holds the job's store, which ended with it. torchrun would have kept it.",
            "end the script with dist.barrier(), or add --via torchrun.",
        )
    first = next(
        (r.condition for r in case.evidence.ranks if r.number in case.verdict.waiting), None
    )
    call = (first.issued_at or (first.error.stack if first.error else first.stack)) if first else ()
    who = words.ranks(case.verdict.waiting)
    if parting.is_guarded(call) or not parting.is_in_a_loop(call):
        if known := _known(hints.HIDDEN_COLLECTIVES, call):
            return known
    if parting.is_guarded(call):
        likely = f"that call is behind a test of the rank, so it is made only by {who}."
        return Advice(likely, "make the call on every rank, and use its result on one.")
    if not parting.is_in_a_loop(call):
        return Advice(fix="let every rank reach that call, or let all decide together to stop.")
    if not parting.is_over_batches(call):
        likely = f"it went round a loop fewer times than {who}, or it stopped early by itself."
        return Advice(likely, hints.SAME_ITEMS, other_fix="stop together: all_reduce the decision.")
    fix = "give every rank the same number of batches, and stop together: all_reduce the decision."
    return Advice(f"it had fewer batches than {who}, or it stopped early by itself.", fix)


def _is_of_a_store(kind: str, text: str) -> bool:
    return kind in ("DistNetworkError", "DistStoreError") or "TCPStore" in text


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
    likely = "the script says devices=1, or names a single-device strategy."
    fix = f"leave devices out, or set devices={case.evidence.launch.devices}. For one process:"
    return Advice(likely, fix, to_copy=(case.command(),))


def _missing(case: Case) -> Advice:
    launch, ranks = case.evidence.launch, case.evidence.ranks
    if any(rank.condition.inside == torch_calls.AGENT for rank in ranks):
        each = "each with its own --node-rank and the same --master-addr"
        return Advice(fix=f"run the same line on every node, {each}.")
    world = max(rank.condition.join.world for rank in ranks if rank.condition.join)
    likely = "the script names a world size of its own, or some ranks were never started."
    fix = "let init_process_group read WORLD_SIZE, or start that many:"
    return Advice(likely, fix, (case.command(f"--devices {world // max(launch.nodes, 1)}"),))


def _settings(case: Case) -> Advice:
    fix = "let init_process_group read RANK, WORLD_SIZE and MASTER_* as they were launched."
    if case.verdict.detail is Detail.DEBUG_LEVEL:
        fix = "set it for all ranks, before they start: --env TORCH_DISTRIBUTED_DEBUG=DETAIL."
    return Advice(fix=fix)


def _no_progress(case: Case) -> Advice:
    option = "--step-timeout" if case.verdict.detail else "--progress-timeout"
    if case.is_warning:
        return Advice()
    return Advice(fix=f"if that work is meant to take so long, raise {option}.")


_BY_CAUSE: dict[str | None, Callable[[Case], Advice]] = {
    "collective-mismatch": mismatches.advise,
    "transport-stuck": _transport,
    "gpu-fault": _gpu_fault,
    "rank-blocked": _blocked,
    "loader-stuck": _loader,
    "rank-crashed": _crashed,
    "rank-left": _left,
    "wrong-shape": _shape,
    "ranks-alone": _alone,
    "missing-ranks": _missing,
    "settings-differ": _settings,
    "no-progress": _no_progress,
}


def advise(case: Case) -> Advice:
    cause, as_they_waited = case.verdict.cause, {r.number: r for r in case.verdict.timed_out}
    ranks = tuple(as_they_waited.get(rank.number, rank) for rank in case.evidence.ranks)
    case = case._replace(evidence=case.evidence._replace(ranks=ranks))
    advice = _BY_CAUSE[cause](case) if cause in _BY_CAUSE else ALWAYS.get(cause, Advice())
    if case.verdict.timed_out and case.verdict.detail is not Detail.KEPT_PEERS_WAITING:
        victims = words.ranks(numbers(case.verdict.timed_out))
        return advice._replace(note=f"torch's own timeout ended {victims} first.")
    needs_records = cause in ("collective-mismatch", "transport-stuck", "unknown")
    has_records = any(rank.record.is_whole for rank in case.evidence.ranks)
    could_have = case.evidence.launch.probed and not case.all_are_joining
    if needs_records and could_have and not has_records:
        note = "this torch gave no Flight Recorder data, so this rests on stacks alone."
        return advice._replace(note=advice.note or note)
    return advice
