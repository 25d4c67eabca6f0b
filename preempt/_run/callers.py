"""What the code above a guard tells of its training: which lines led here, and for which trial of a sweep."""

from __future__ import annotations

import inspect
import itertools
import linecache
import os
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

WANDB_RUN = "WANDB_RUN_ID"
_SWEEPERS = ("hyperopt", "ax", "nevergrad", "skopt", "bayes_opt", "flaml", "smac", "keras_tuner")
_LIBRARIES = (
    "<frozen",
    f"{Path(__file__).parents[1]}{os.sep}",
    *(f"{sysconfig.get_path(kind)}{os.sep}" for kind in ("stdlib", "purelib")),
)


def user_frames() -> Iterator[FrameType]:
    """The callers that belong to no installed library, innermost first."""
    for frame in _frames():
        path = frame.f_code.co_filename
        if not path.startswith(_LIBRARIES) and f"{os.sep}site-packages{os.sep}" not in path:
            yield frame


def source_line(frame: FrameType) -> str:
    return f"{frame.f_code.co_name}: {linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()}"


def variables(frame: FrameType) -> dict[str, Any]:
    snapshot, code = frame.f_locals, frame.f_code
    found = {name: value for name, value in snapshot.items() if isinstance(name, str)}
    # Before Python 3.13 the frame keeps this snapshot, and with it every tensor that the script goes on to
    # delete. A fourth reference is the script's own, from `locals()`.
    if type(snapshot) is dict and code.co_flags & inspect.CO_OPTIMIZED and sys.getrefcount(snapshot) <= 3:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            snapshot.pop(name, None)
    return found


def argument_names(frame: FrameType) -> list[str]:
    found = inspect.getargs(frame.f_code)
    return [name for name in (*found.args, found.varargs, found.varkw) if name and name != "self"]


def trial_parameters() -> dict[str, Any] | None:
    """None unless a sweeper has picked this training. Empty if it has, but we cannot see what it picked.

    A grid that is written down in the script or on the command line is no sweeper: its order is fixed.
    """
    for find in (_of_hydra, _of_optuna, _of_wandb, _of_any_objective):
        if (parameters := find()) is not None:
            return parameters
    return None


def _of_hydra() -> dict[str, Any] | None:
    module = sys.modules.get("hydra.core.hydra_config")
    if module is None or not module.HydraConfig.initialized():
        return None
    hydra = module.HydraConfig.get()
    sweeper = (hydra.get("sweeper") or {}).get("_target_", "")
    if hydra.job.get("num", None) is None or sweeper.endswith(".BasicSweeper"):
        return None
    return dict(line.partition("=")[::2] for line in hydra.overrides.task)


def _of_optuna() -> dict[str, Any] | None:
    """From the nearest variable that holds a trial, which also serves `study.ask()`."""
    if (module := sys.modules.get("optuna.trial")) is None:
        return None
    for frame in _frames():
        # `isinstance` would wake a lazy proxy.
        trials = [each for each in variables(frame).values() if issubclass(type(each), module.BaseTrial)]
        live = [each for each in trials if not isinstance(each, module.FrozenTrial)]
        if trials:
            return dict((live or trials)[-1].params)
    return None


def _of_wandb() -> dict[str, Any] | None:
    """An agent that starts a command puts the parameters in its arguments, which are in the run's name."""
    is_function = os.environ.get("WANDB_SWEEP_ID") and any(_package(each) == "wandb" for each in _frames())
    run = os.environ.get(WANDB_RUN)
    return ({WANDB_RUN: run} if run else {}) if is_function else None


def _of_any_objective() -> dict[str, Any] | None:
    """The arguments of the function that a sweeper has called."""
    for objective, caller in itertools.pairwise(_frames()):
        if _package(caller) in _SWEEPERS:
            values = variables(objective)
            return {name: values.get(name) for name in argument_names(objective)}
    return None


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        if not str(frame.f_globals.get("__name__")).startswith("preempt."):
            yield frame
        frame = frame.f_back
