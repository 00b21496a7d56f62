"""Turn the ranks' weight checks into the warnings `replicas-differ` and `not-finite`.

The probe, safelaunch's code inside each rank, occasionally sends a few values of the model's
parameters. Under DDP these must be the same on every rank, so a difference means that the replicas
are silently training different models. run/leader.py feeds the checks to a `WeightComparer`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ..base import words
from ..model import JobWarning, NotFinite, TensorSample, WeightChecks, WeightSample

# Values may differ by this share of their tensor's magnitude. Harmless rounding, as in
# sharpness-aware training, is smaller.
_TOLERANCE = 1e-5
# Half precision rounds by more than that, so this many machine epsilons are allowed too.
_ROUNDING_STEPS = 4
_MOST_INCOMPLETE = 256  # sets of samples that are kept while some rank's sample is missing


class WeightComparer:
    """Collects the ranks' samples, and compares each set once it is complete."""

    def __init__(self) -> None:
        self._incomplete: dict[object, dict[int, WeightSample]] = {}

    def warnings_from(self, checks: WeightChecks) -> Iterator[JobWarning]:
        """Take in one supervisor's latest checks, and yield the warnings that follow from them."""
        if checks.not_finite:
            yield _not_finite(min(checks.not_finite, key=lambda each: (each.step, each.rank)))
        for sample in checks.samples:
            names = tuple(tensor.name for tensor in sample.tensors)
            moment = sample.rendezvous, sample.optimizer_step, sample.collectives
            key = sample.senders, names, moment
            by_rank = self._incomplete.setdefault(key, {})
            by_rank[sample.rank] = sample
            if by_rank.keys() == set(sample.senders):
                del self._incomplete[key]
                if warning := compare([by_rank[rank] for rank in sample.senders]):
                    yield warning
        for oldest in list(self._incomplete)[:-_MOST_INCOMPLETE]:
            del self._incomplete[oldest]


def _not_finite(found: NotFinite) -> JobWarning:
    """Return the warning for a rank whose weights contain NaN or infinity."""
    seen = f"{found.bad} of the {words.count(found.read, 'tensor')} that were sampled"
    if found.finite_at is not None:
        seen += f". At step {found.finite_at} they were still finite"
    return JobWarning(
        "not-finite",
        f"the weights of rank {found.rank} are NaN or infinite at step {found.step}",
        ranks=(found.rank,),
        step=found.step,
        seen=f"{seen}.",
        fix="copy your last good checkpoint now, before the script saves over it. Then resume from "
        "it, perhaps with a lower learning rate or with gradient clipping.",
    )


def compare(samples: Sequence[WeightSample]) -> JobWarning | None:
    """Return a warning if replicas that were sampled at the same moment have drifted apart."""
    # The reference is the replica that agrees with the most others.
    reference = min(samples, key=lambda own: sum(1 for other in samples if _drifted(own, other)))
    drifted = {each.rank: found for each in samples if (found := _drifted(reference, each))}
    if not drifted:
        return None
    names = list(dict.fromkeys(tensor.name for found in drifted.values() for tensor in found))
    late = [tensor.name for tensor in reference.tensors if tensor.is_late and tensor.name in names]
    reason, fix = _reason(samples, all_were_added_late=len(late) == len(names))
    return JobWarning(
        "replicas-differ",
        f"at step {reference.step}, the weights of {words.ranks(drifted)} differ from those of "
        f"rank {reference.rank}",
        ranks=tuple(drifted),
        step=reference.step,
        seen=f"{len(names)} of the {words.count(len(reference.tensors), 'parameter')} that were "
        f"sampled differ: {words.some(names)}. {reason}".strip(),
        fix=fix,
    )


def _drifted(ours: WeightSample, theirs: WeightSample) -> list[TensorSample]:
    """Return the tensors whose difference shows that two replicas have drifted apart.

    If most tensors differ, that is all of those. Otherwise it is only those that DDP does not
    average, because they were added or unfrozen after it wrapped the model. A few others may differ
    in a healthy job, such as an embedding with `max_norm`.
    """
    differing = [a for a, b in zip(ours.tensors, theirs.tensors) if _differ(a, b)]
    if len(differing) > len(ours.tensors) / 2:
        return differing
    return [tensor for tensor in differing if tensor.is_late]


def _differ(ours: TensorSample, theirs: TensorSample) -> bool:
    """Return whether two samples of one tensor differ by more than rounding can explain."""
    magnitude = max(map(abs, ours.values + theirs.values), default=0)
    tolerance = max(_TOLERANCE, _ROUNDING_STEPS * ours.precision) * magnitude
    return any(abs(a - b) > tolerance for a, b in zip(ours.values, theirs.values))


def _reason(samples: Sequence[WeightSample], all_were_added_late: bool) -> tuple[str, str]:
    """Return a sentence on why the replicas differ ("" if unknown), and the fix to suggest."""
    bypassing = [each.rank for each in samples if not each.passes]
    if bypassing:
        return (
            f"In the last step, {words.ranks(bypassing)} never called the DDP wrapper.",
            "call the wrapped model itself, and not model.module or an unwrapped model. DDP "
            "averages gradients only after a forward pass through its wrapper.",
        )
    if all_were_added_late:
        return (
            "They were added or unfrozen after DDP had wrapped the model.",
            "add and unfreeze parameters before the model is wrapped, or wrap it again afterwards.",
        )
    if len({each.rates for each in samples}) > 1:
        return (
            "The ranks' learning rates differ.",
            "step the scheduler on every rank, with a value that is the same on all of them.",
        )
    if any(not each.last_pass_was_synced for each in samples):
        return (
            "The last forward pass of the step ran with gradient sync off.",
            "sync must be on during the last forward pass of each step. no_sync() and "
            "require_backward_grad_sync take effect at the forward pass, and not at backward().",
        )
    return (
        "",
        "look for code that changes the weights or gradients on some ranks only, or that lets a "
        "rank skip a backward pass.",
    )
