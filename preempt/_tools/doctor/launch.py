"""A line that starts training, and the processes that stand between Slurm and Python on it."""

from __future__ import annotations

import dataclasses
import re
from typing import Literal

from preempt._tools.doctor.code import TrainingCode
from preempt._tools.doctor.directives import Option
from preempt._tools.doctor.shell import Place
from preempt._tools.doctor.variables import Word
from preempt.config import Config

DEVICES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
SETTINGS = ("PWD", *DEVICES, *(f"PREEMPT_{field.name.upper()}" for field in dataclasses.fields(Config)))
"""The variables that a `Launch` takes from its shell."""
Kind = Literal["exec", "srun", "supervisor", "python", "launcher", "container", "wrapper"]
"""The supervisor is `preempt run`. A wrapper, such as a shell, may stay alive above its command."""


@dataclasses.dataclass(frozen=True)
class Command:
    words: list[str]
    start: int
    place: Place


@dataclasses.dataclass(frozen=True)
class Layer:
    kind: Kind
    program: Word


@dataclasses.dataclass(frozen=True)
class Launch:
    command: Command
    """The batch script's own command."""
    layers: tuple[Layer, ...] = ()
    """The outermost first."""
    env: dict[str, str] = dataclasses.field(default_factory=dict)
    srun_options: tuple[Option, ...] = ()
    run_options: tuple[str, ...] = ()
    """The options of `preempt run`."""
    arguments: tuple[str, ...] = ()
    """The Python file or module, and its arguments."""
    code: TrainingCode = dataclasses.field(default_factory=TrainingCode)

    def under(self, kind: Kind, program: Word) -> Launch:
        return dataclasses.replace(self, layers=(*self.layers, Layer(kind, program)))

    def has(self, kind: Kind) -> bool:
        return any(layer.kind == kind for layer in self.layers)

    @property
    def first_of_task(self) -> Layer:
        """The layer below srun, or else the one below `exec`, or else the first."""
        outer = [at for at, layer in enumerate(self.layers) if layer.kind in ("exec", "srun")]
        return self.layers[max(outer, default=-1) + 1]

    @property
    def receiver(self) -> Kind | None:
        """The process at which Slurm's signals arrive. None if they arrive only at the batch shell."""
        if not self.has("srun") and not self.has("exec"):
            return None
        above = self.layers[: self.layers.index(self.first_of_task)]
        if any(layer.kind == "supervisor" for layer in above):
            return "supervisor"  # Before srun, it puts another supervisor into each task.
        return self.first_of_task.kind

    def options(self) -> dict[str, str]:
        """The `Config` options that the line sets. A value may hold a variable that we cannot expand."""
        options = {}
        for variable, value in self.env.items():
            if variable.startswith("PREEMPT_") and value.strip():
                options[variable.removeprefix("PREEMPT_").lower()] = value
        flags = "\0".join(self.run_options)
        for name, value in re.findall(r"--(signal|dir|lead-s|max-requeues)[=\0]([^\0]+)", flags):
            options[name.replace("-", "_")] = value
        if "--chain" in self.run_options:
            options["chain"] = "true"
        for argument in (*self.command.words, *self.arguments):  # A wrapper script may pass its own on.
            options.update(re.findall(r"^\+*preempt\.(\w+)=(?!null$)([^,]*)$", argument))
        return options
