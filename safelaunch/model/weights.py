"""What the probe's weight checks report, and the warnings that come of them."""

from typing import NamedTuple, Optional


class TensorSample(NamedTuple):
    name: str
    values: tuple[float, ...]
    is_late: bool = False  # It was added or unfrozen after DDP had wrapped the module.
    precision: float = 0.0  # the machine epsilon of its type


class WeightSample(NamedTuple):
    """A few values from one rank's replica of a module, just before an optimizer step."""

    rank: int
    senders: tuple[int, ...]  # the ranks of DDP's group that send a sample
    step: int
    tensors: tuple[TensorSample, ...]
    # Samples are compared only if the next three agree, so that they are of the same moment.
    optimizer_step: int = 0
    collectives: int = 0  # on DDP's group
    rendezvous: str = ""
    passes: int = 0  # forward passes through DDP's wrapper in the last step
    last_pass_was_synced: bool = True  # DDP was to average the gradients of the last of those.
    rates: tuple[float, ...] = ()  # the learning rate of each parameter group


class NotFinite(NamedTuple):
    """One rank has found NaN or infinity in its weights."""

    rank: int
    step: int
    finite_at: Optional[int]  # the step of the check before
    bad: int  # tensors
    read: int


class WeightChecks(NamedTuple):
    """What the probes of one supervisor have sent since it last passed that on."""

    samples: tuple[WeightSample, ...] = ()
    not_finite: tuple[NotFinite, ...] = ()


class JobWarning(NamedTuple):
    """A sign that training has gone wrong without failing. It never ends the job."""

    cause: str
    summary: str
    ranks: tuple[int, ...]
    step: int
    seen: str = ""
    fix: str = ""
