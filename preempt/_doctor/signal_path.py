"""Follows a signal from Slurm down the processes of a launch line, to see whether it reaches Python.

Slurm delivers a signal to the batch shell, or to the tasks that srun starts. Each process below that point
passes the signal on, holds it, or dies of it. The first process that does not pass it on decides the result.
"""

from __future__ import annotations

import dataclasses
from typing import Literal

from preempt._doctor.launch import Launch, Layer

_FORWARDED = {"srun": ("USR1", "USR2"), "launcher": ("TERM", "INT", "HUP", "QUIT")}


@dataclasses.dataclass(frozen=True)
class SignalPath:
    fate: Literal["arrives", "unheard", "kills", "unsure"]
    why: str = ""
    """Completes a sentence that begins with the signal's name."""


def warning(launch: Launch, signal: str, *, batch: bool) -> SignalPath:
    """The path of a signal that Slurm sends to the batch shell if `batch`, and else to srun's tasks."""
    layers = list(launch.layers)
    if not batch:
        kinds = [layer.kind for layer in layers]
        if "srun" not in kinds:
            if "opaque" in kinds:
                return _unsure(layers[kinds.index("opaque")])
            return SignalPath("unheard", "goes only to what srun starts, and this line has no srun")
        if "run" in kinds[: kinds.index("srun")]:
            return SignalPath("arrives")
        layers = layers[kinds.index("srun") + 1 :]
    for layer in layers:
        if layer.kind in ("run", "python", "program"):
            break
        if layer.kind == "opaque":
            return _unsure(layer)
        if layer.kind == "parent" and signal in layer.traps:
            if layer.background:
                return SignalPath("unsure", f"reaches Python only if the trap in {layer.name} passes it on")
            return SignalPath(
                "unheard", f"is held by {layer.name}, which runs a trap only once its command has ended"
            )
        if layer.kind != "container" and signal not in _FORWARDED.get(layer.kind, ()):
            return SignalPath("kills", f"kills {layer.name}, and the job with it, before Python can save")
    return SignalPath("arrives")


def termination(launch: Launch) -> SignalPath:
    """The path of the SIGTERM that ends a job, which goes to the steps and to the batch shell."""
    return warning(launch, "TERM", batch=not launch.has("srun"))


def _unsure(layer: Layer) -> SignalPath:
    return SignalPath("unsure", f"reaches Python only if {layer.name}, which cannot be checked, passes it on")
