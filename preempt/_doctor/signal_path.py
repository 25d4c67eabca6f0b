"""Follows a signal down the processes of a launch line, to see whether it reaches Python.

Each process passes the signal on, holds it, or dies of it. The first that does not pass it on decides the
result. Where Slurm signals a task's children too, a process needs only to survive.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Literal

from preempt._doctor.launch import Launch, Layer
from preempt._doctor.site import Reach

IGNORED_BY_DEFAULT = ("URG", "CONT", "CHLD", "WINCH")
_ENDING = ("TERM", "INT", "HUP", "QUIT")
_FORWARDED = {"srun": ("USR1", "USR2"), "launcher": _ENDING, "timeout": _ENDING}


@dataclasses.dataclass(frozen=True)
class SignalPath:
    fate: Literal["arrives", "unheard", "kills", "unsure"]
    why: str = ""
    """Completes a sentence that begins with the signal's name."""


def follow(layers: Sequence[Layer], signal: str, reach: Reach = "task") -> SignalPath:
    """The path of a signal that is sent to the first of `layers`."""
    for at, layer in enumerate(layers):
        if layer.kind == "run":
            return _below_supervisor(layers[at + 1 :])
        if layer.kind == "python":
            break
        if layer.kind == "opaque" or layer.isolates:
            return _unsure(layer)
        if layer.kind == "parent" and signal in layer.traps:
            if reach != "task":
                continue
            if layer.background:
                return SignalPath("unsure", f"reaches Python only if the trap in {layer.name} passes it on")
            return SignalPath(
                "unheard", f"is held by {layer.name}, which runs a trap only once its command has ended"
            )
        if layer.kind == "container" or signal in (*_FORWARDED.get(layer.kind, ()), layer.sends):
            continue
        if signal not in IGNORED_BY_DEFAULT:
            what = "makes srun kill its tasks" if layer.kind == "srun" and signal in _ENDING else None
            return SignalPath(
                "kills", f"{what or f'kills {layer.name}, and the job with it,'} before Python can save"
            )
        if reach == "task":
            return SignalPath("unheard", f"is ignored by {layer.name}")
    return SignalPath("arrives")


def to_tasks(launch: Launch, signal: str, reach: Reach) -> SignalPath:
    """The path of a signal that Slurm sends to the tasks that srun starts."""
    kinds = [layer.kind for layer in launch.layers]
    if "srun" in kinds:
        return follow(launch.layers[kinds.index("srun") + 1 :], signal, reach)
    if "opaque" in kinds:
        return _unsure(launch.layers[kinds.index("opaque")])
    return SignalPath("unheard", "goes only to what srun starts, and this line has no srun")


def warning(launch: Launch, signal: str, reach: Reach, *, batch: bool) -> SignalPath:
    """The path of `--signal`, which goes to the batch shell alone if `batch`."""
    return follow(launch.layers, signal) if batch else to_tasks(launch, signal, reach)


def termination(launch: Launch, reach: Reach) -> SignalPath:
    """The path of the SIGTERM that ends a job, which goes to the steps and to the batch shell."""
    if launch.has("srun"):
        return to_tasks(launch, "TERM", reach)
    path = follow(launch.layers, "TERM", reach)
    hidden = next((layer for layer in launch.layers if layer.kind == "opaque"), None)
    if hidden and path.fate == "arrives":
        return SignalPath("unsure", f"may kill what {hidden.name} starts, since that cannot be checked")
    return path


def _below_supervisor(layers: Sequence[Layer]) -> SignalPath:
    """`preempt run` tells the guards directly, and they find it through their environment."""
    if isolating := next((layer for layer in layers if layer.isolates), None):
        why = f"reaches Python only if {isolating.name} passes on the environment and the submit folder"
        return SignalPath("unsure", why)
    return SignalPath("arrives")


def _unsure(layer: Layer) -> SignalPath:
    return SignalPath("unsure", f"reaches Python only if {layer.name}, which cannot be checked, passes it on")
