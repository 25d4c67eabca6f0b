"""Describes a line that starts training, and the processes that stand between Slurm and Python on that line.

For example, `srun preempt run -- torchrun train.py` has three layers: srun, the supervisor and a launcher.
Which of them gets Slurm's signals decides whether the job can save.
"""

from __future__ import annotations

import dataclasses
import re
from typing import Literal

from preempt._tools.doctor.shell import Place
from preempt._tools.doctor.slurm_options import SlurmOption
from preempt._tools.doctor.training_code import TrainingCode
from preempt._tools.doctor.variables import Word
from preempt.config import Config

DEVICE_VARIABLES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
_OPTION_VARIABLES = [f"PREEMPT_{field.name.upper()}" for field in dataclasses.fields(Config)]
RELEVANT_VARIABLES = ("PWD", *DEVICE_VARIABLES, *_OPTION_VARIABLES)
"""The variables that a `Launch` takes from its shell."""
LayerKind = Literal["exec", "srun", "supervisor", "python", "launcher", "container", "wrapper"]
"""The supervisor is `preempt run`. A wrapper is any other program that may stay alive above its command."""

_SUPERVISOR_OPTION = re.compile(r"--(signal|dir|lead-s|max-requeues)[=\0]([^\0]+)")
"""Matches an option of `preempt run` with its value, in words that are joined by null characters."""
_HYDRA_OVERRIDE = re.compile(r"^\+*preempt\.(\w+)=(?!null$)([^,]*)$")
"""Matches an argument such as `preempt.signal=USR1`. A value with commas is a sweep, and is left out."""


@dataclasses.dataclass(frozen=True)
class ShellCommand:
    """One command of a script, with its expanded words and the offset at which it begins."""

    words: list[str]
    start: int
    place: Place


@dataclasses.dataclass(frozen=True)
class Layer:
    """One of the programs on a launch line."""

    kind: LayerKind
    program: Word


@dataclasses.dataclass(frozen=True)
class Launch:
    """One line that starts training. It is built up layer by layer as the line is read."""

    command: ShellCommand
    """The command in the batch script itself, also if that only calls another script that trains."""
    layers: tuple[Layer, ...] = ()
    """The programs from the outermost one down to Python or its launcher."""
    env: dict[str, str] = dataclasses.field(default_factory=dict)
    """The variables that the innermost program gets, as far as they matter to us."""
    srun_options: tuple[SlurmOption, ...] = ()
    run_options: tuple[str, ...] = ()
    """The options of `preempt run`."""
    arguments: tuple[str, ...] = ()
    """The Python file or module, and its arguments."""
    code: TrainingCode = dataclasses.field(default_factory=TrainingCode)

    def with_layer(self, kind: LayerKind, program: Word) -> Launch:
        """Return a copy that has one more layer, below the others."""
        return dataclasses.replace(self, layers=(*self.layers, Layer(kind, program)))

    def has(self, kind: LayerKind) -> bool:
        return any(layer.kind == kind for layer in self.layers)

    @property
    def first_of_task(self) -> Layer:
        """The first program of Slurm's task: the layer below srun or `exec`, or else the first layer."""
        index_below = 0
        for index, layer in enumerate(self.layers):
            if layer.kind in ("exec", "srun"):
                index_below = index + 1
        return self.layers[index_below]

    @property
    def receiver(self) -> LayerKind | None:
        """The kind of process at which Slurm's signals arrive.

        It is None if only the batch shell gets them.
        """
        if not self.has("srun") and not self.has("exec"):
            return None
        first = self.first_of_task
        above = self.layers[: self.layers.index(first)]
        if any(layer.kind == "supervisor" for layer in above):
            return "supervisor"  # A `preempt run` before srun puts another supervisor into each task.
        return first.kind

    @property
    def receiver_handles_signals(self) -> bool:
        """Whether the signals arrive at the guard's own process, or at one that passes them on to it."""
        return self.receiver in ("supervisor", "python")

    @property
    def has_auto(self) -> bool:
        """Whether the line has `preempt run --auto`, which adds the callback to a trainer."""
        return "--auto" in self.run_options

    def guard_options(self) -> dict[str, object]:
        """Return the guard's options that this line and its Python code set.

        A later source overrides an earlier one: the variables, the options of `preempt run`, Hydra's
        overrides and the code. A value may hold a variable that we cannot expand.
        """
        options: dict[str, object] = {}
        for variable, value in self.env.items():
            if variable.startswith("PREEMPT_") and value.strip():
                options[variable.removeprefix("PREEMPT_").lower()] = value
        for name, value in _SUPERVISOR_OPTION.findall("\0".join(self.run_options)):
            options[name.replace("-", "_")] = value
        if "--chain" in self.run_options:
            options["chain"] = "true"
        # The outer command's words count too, since a wrapper script may pass its own arguments on.
        for argument in (*self.command.words, *self.arguments):
            options.update(_HYDRA_OVERRIDE.findall(argument))
        return options | self.code.options
