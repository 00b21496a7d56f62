"""Records for the checks of a model's weights, and for the warnings that come of them.

Now and then, at an optimizer step, the probe (safelaunch's code inside each rank) reads a few
weights; see probe/weights.py. explain/weight_warnings.py warns if they are NaN or infinite, or if
DDP's replicas of the model have drifted apart.
"""

from typing import NamedTuple, Optional


class TensorSample(NamedTuple):
    """A few values from one parameter."""

    name: str
    values: tuple[float, ...]
    is_late: bool = False  # The parameter was added or unfrozen after DDP had wrapped the module.
    precision: float = 0.0  # the machine epsilon of its dtype


class WeightSample(NamedTuple):
    """A few values from one rank's replica of a module, just before an optimizer step."""

    rank: int
    senders: tuple[int, ...]  # the ranks of DDP's group that send a sample
    step: int  # the step as a report shows it
    tensors: tuple[TensorSample, ...]
    # Samples are compared only if these three fields agree, so that they are of the same moment.
    optimizer_step: int = 0  # the steps of this one optimizer
    collectives: int = 0  # the calls that have been made on DDP's group
    rendezvous: str = ""  # the port at which the ranks met, which the supervisor fills in
    # The rest help to explain a difference.
    passes: int = 0  # forward passes through DDP's wrapper in the last step
    last_pass_was_synced: bool = True  # DDP was to average the gradients of the last of those.
    rates: tuple[float, ...] = ()  # the learning rate of each parameter group


class NotFinite(NamedTuple):
    """One rank's report that it has found NaN or infinity in its weights."""

    rank: int
    step: int
    finite_at: Optional[int]  # the step of the previous check; None if this was the first
    bad: int  # how many of the sampled tensors are not finite
    read: int  # how many tensors were sampled


class WeightChecks(NamedTuple):
    """What the probes of one supervisor have sent since it last passed their results on."""

    samples: tuple[WeightSample, ...] = ()
    not_finite: tuple[NotFinite, ...] = ()


class JobWarning(NamedTuple):
    """A sign that training has gone wrong without failing. It never ends the job."""

    cause: str  # "replicas-differ" or "not-finite"
    summary: str  # what is wrong, in one line
    ranks: tuple[int, ...]  # the ranks whose weights are wrong
    step: int  # the step at which that was found
    seen: str = ""  # the text of the warning's "seen" line
    fix: str = ""  # the text of its "fix" line
