"""Turn the probes' weight checks into the warnings `replicas-differ` and `not-finite`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ..base import words
from ..model import JobWarning, NotFinite, TensorSample, WeightChecks, WeightSample

_TOLERANCE = 1e-5  # of a tensor's magnitude. Rounding, as in sharpness-aware training, is less.
_ROUNDING_STEPS = 4  # In half precision, rounding is more than that.
_MOST_INCOMPLETE = 256


class WeightComparer:
    """Collects the ranks' samples, and compares each set once it is complete."""

    def __init__(self) -> None:
        self._incomplete: dict[object, dict[int, WeightSample]] = {}

    def warnings_from(self, checks: WeightChecks) -> Iterator[JobWarning]:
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
    reference = min(samples, key=lambda own: sum(bool(_drifted(own, other)) for other in samples))
    drifted = {each.rank: found for each in samples if (found := _drifted(reference, each))}
    if not drifted:
        return None
    names = list(dict.fromkeys(tensor.name for found in drifted.values() for tensor in found))
    late = [tensor.name for tensor in reference.tensors if tensor.is_late and tensor.name in names]
    reason, fix = _reason(samples, late if len(late) == len(names) else [])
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
    """Return the tensors that differ, if most do, or if one does that DDP does not average.

    A few others may differ in a healthy job, such as an embedding with `max_norm`.
    """
    differing = [a for a, b in zip(ours.tensors, theirs.tensors) if _differ(a, b)]
    if len(differing) > len(ours.tensors) / 2:
        return differing
    return [tensor for tensor in differing if tensor.is_late]


def _differ(ours: TensorSample, theirs: TensorSample) -> bool:
    magnitude = max(map(abs, ours.values + theirs.values), default=0)
    tolerance = max(_TOLERANCE, _ROUNDING_STEPS * ours.precision) * magnitude
    return any(abs(a - b) > tolerance for a, b in zip(ours.values, theirs.values))


def _reason(samples: Sequence[WeightSample], late: Sequence[str]) -> tuple[str, str]:
    """Return what the hooks have shown of the cause, if anything, and a fix."""
    bypassing = [each.rank for each in samples if not each.passes]
    if bypassing:
        return (
            f"In the last step, {words.ranks(bypassing)} never called the DDP wrapper.",
            "call the wrapped model itself, and not model.module or an unwrapped model. DDP "
            "averages gradients only after a forward pass through its wrapper.",
        )
    if late:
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
