"""Add what the source code says to a copy of the evidence (the snapshot of all ranks).

Sampling reads no source, so its frames have only a file, a line and a function. Before a report,
run/explainer.py and run/status.py read the files that `files_needed` names, and pass them to
`with_source`. That adds each line's text and the loops and tests around it.

An inspection is the detailed reading of a rank (its variables, threads and past calls) that is made
only for a report.
"""

from __future__ import annotations

import os.path
from collections.abc import Callable, Iterator
from typing import Any

from ..model import GONE, Condition, Evidence, Frame, LinesRun, Phase, Rank
from ..model.stacks import (
    innermost_user_frame,
    is_shutting_down,
    is_stdlib_frame,
    is_user_frame,
    will_reraise,
)
from ..model.torch_calls import BACKWARD, has_frame_matching
from . import branches
from .source import Source


def files_needed(evidence: Evidence) -> set[str]:
    """Return the paths whose text `with_source` can use."""
    # Libraries take long to parse. Their `if`s matter only when the ranks' past calls are compared,
    # so otherwise only the files of the two innermost frames and of the user's code are read.
    has_history = any(
        rank.details.inspection and rank.details.inspection.history.calls for rank in evidence.ranks
    )
    paths = branches.files_that_differ(evidence)
    for condition in _distinct_conditions(evidence):
        for stack in _stacks_in(condition):
            paths.update(frame.file for frame in stack[:2])
            paths.update(frame.file for frame in stack if is_user_frame(frame))
            if has_history:
                paths.update(frame.file for frame in stack if not is_stdlib_frame(frame))
    return paths


def with_source(evidence: Evidence, source: Source) -> Evidence:
    """Return the evidence with the text of its lines, and the branches that only some ranks ran."""
    root = _script_folder(evidence)
    annotated: dict[Frame, Frame] = {}

    def annotate(frame: Frame) -> Frame:
        if frame not in annotated:
            annotated[frame] = source.annotate(frame)._replace(short_path=_short_path(frame, root))
        return annotated[frame]

    enriched: dict[tuple[int, bool], Condition] = {}  # Thousands of ranks may share a condition.

    def enrich(rank: Rank) -> Rank:
        call = rank.oldest_call
        is_backward_call = bool(call and call.in_backward)
        key = id(rank.condition), is_backward_call
        if key not in enriched:
            condition = _with_thread_origins(rank.condition, source, is_backward_call)
            enriched[key] = _with_handled_error_resolved(_map_frames(condition, annotate))
        return rank._replace(condition=enriched[key])

    found = evidence.branches or tuple(branches.find(evidence, source))
    return evidence._replace(
        ranks=tuple(map(enrich, evidence.ranks)), branches=_map_frames(found, annotate)
    )


def _with_thread_origins(condition: Condition, source: Source, is_backward_call: bool) -> Condition:
    """Add the script's line to calls made by a thread that has none of the user's frames.

    Autograd's thread gets the script's `backward()` line, and an asynchronous checkpoint's thread
    gets its `async_save()` line, if the code on the main stack has exactly one such call.
    """
    inspection = condition.details.inspection
    if not inspection:
        return condition
    issued_at = condition.details.issued_at
    if is_backward_call and condition.inside != BACKWARD and not issued_at:
        issued_at = source.only_call_of("backward", condition.stack)
    helpers = []
    for helper in inspection.helpers:
        saves_a_checkpoint = has_frame_matching(helper.stack, "/torch/distributed/checkpoint/")
        if saves_a_checkpoint and not innermost_user_frame(helper.stack):
            origin = source.only_call_of("async_save", condition.stack)
            helper = helper._replace(stack=helper.stack + origin)
        helpers.append(helper)
    inspection = inspection._replace(helpers=tuple(helpers))
    details = condition.details._replace(issued_at=issued_at, inspection=inspection)
    return condition._replace(details=details)


def _with_handled_error_resolved(condition: Condition) -> Condition:
    """Decide from the source whether a rank will survive the exception that it is handling.

    In a `finally`, or a handler that raises again, the exception becomes the rank's error. A
    SystemExit that the script has swallowed means that the rank is not exiting after all.
    """
    handling = condition.details.handling
    if not handling or condition.state == GONE:
        return condition
    goes_on_raising = will_reraise(condition.stack)
    if handling.is_a_failure and goes_on_raising and not condition.error:
        return condition._replace(error=handling)
    has_caught_exit = handling.type == "SystemExit" and condition.phase is Phase.EXITING
    if has_caught_exit and not goes_on_raising and not is_shutting_down(condition.stack):
        phase = Phase.JOINED if condition.join else Phase.STARTED
        return condition._replace(
            phase=phase, error=None, left_from=(), failure=condition.failure._replace(seen=())
        )
    return condition


def _script_folder(evidence: Evidence) -> str:
    """Return the folder of the script, taken from the first outermost user frame that is found."""
    for condition in _distinct_conditions(evidence):
        for stack in _stacks_in(condition):
            for frame in reversed(stack):
                if is_user_frame(frame):
                    return os.path.dirname(os.path.normpath(frame.file)) + "/"
    return "/"


def _short_path(frame: Frame, root: str) -> str:
    """Return a frame's path relative to the script's folder, or its base name if it is outside."""
    path = os.path.normpath(frame.file)
    if root != "/" and path.startswith(root):
        return path.removeprefix(root)
    return os.path.basename(path)


def _distinct_conditions(evidence: Evidence) -> list[Condition]:
    """Return each condition object once. Ranks that do the same thing share one."""
    return list({id(rank.condition): rank.condition for rank in evidence.ranks}.values())


def _stacks_in(value: Any) -> Iterator[tuple[Frame, ...]]:
    """Yield every stack in a record of nested tuples, however deep."""
    if not isinstance(value, tuple) or not value or isinstance(value, LinesRun):
        return
    if isinstance(value[0], Frame):
        yield value
        return
    for part in value:
        yield from _stacks_in(part)


def _map_frames(value: Any, change: Callable[[Frame], Frame]) -> Any:
    """Return a copy of a record of nested tuples, with `change` applied to every frame in it."""
    if isinstance(value, Frame):
        return change(value)
    if not isinstance(value, tuple) or isinstance(value, LinesRun):
        return value
    parts = [_map_frames(part, change) for part in value]
    return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
