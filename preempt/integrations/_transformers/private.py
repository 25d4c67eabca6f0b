"""Every name that we use and transformers does not document. `missing` looks for them before a training."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

from transformers import Trainer

from preempt._base import private_names
from preempt._base.patches import replaced, wrapped

TESTED = "5.27"

# The trainer's methods, with the parameters that they must begin with. The other modules know them by key.
_METHODS = {
    "measure": "set_initial_training_values(args dataloader)",
    "init state": "_init_training_state(max_steps)",
    "run epoch": "_run_epoch(model epoch train_dataloader steps_in_epoch num_update_steps_per_epoch trial "
    "ignore_keys_for_eval start_time resume_from_checkpoint epochs_trained steps_trained_in_current_epoch)",
    "skip batches": "get_resumed_dataloader(dataloader)",
    "report": "_maybe_log_save_evaluate(tr_loss grad_norm model trial epoch ignore_keys_for_eval start_time "
    "learning_rate)",
    "evaluate": "_evaluate",
    "evaluation loop": "evaluation_loop(dataloader)",
    "finalize": "_finalize_training(trial num_train_samples start_time)",
    "output dir": "_get_output_dir(trial)",
    "save optimizer": "_save_optimizer_and_scheduler(output_dir)",
    "save scaler": "_save_scaler(output_dir)",
    "save rng": "_save_rng_state(output_dir)",
    "report keys": "_issue_warnings_after_load(load_result)",
    "load rng": "_load_rng_state",
    "load callbacks": "_load_callback_state",
}
# What its logged figures depend on, and its checkpoint leaves out. The keys are stored, and never change.
_SUMS = {
    "_tr_loss": "_tr_loss",
    "_total_loss_scalar": "_total_loss_scalar",
    "_globalstep_last_logged": "_globalstep_last_logged",
    "_initial_global_step": "_initial_global_step",
    "current_flos": "current_flos",
}
# What TRL's trainers keep of their own, each only some of it. The keys are stored.
_OF_TRL = {
    "micro_steps": "_step",
    "generations": "_buffered_inputs",
    "metrics": "_metrics",
    "tokens": "_total_train_tokens",
    "entropy_coef": "entropy_coef",
    "entropy": "_last_world_entropy",
}


def trl_state(trainer: Any) -> dict[str, Any]:
    if not any(kind.__module__.startswith("trl.") for kind in type(trainer).__mro__):
        return {}
    if hasattr(trainer.args, "steps_per_generation") and not hasattr(trainer, _OF_TRL["generations"]):
        loss = "a run that stops between two generations is not exact"
        private_names.warn_of_missing("TRL", [_OF_TRL["generations"]], loss, "TRL 1.20")
    return {key: vars(trainer)[name] for key, name in _OF_TRL.items() if name in vars(trainer)}


def load_trl_state(trainer: Any, saved: dict[str, Any]) -> None:
    vars(trainer).update({_OF_TRL[key]: value for key, value in saved.items()})


def missing() -> list[str]:
    names = [*(f"Trainer.{method}" for method in _METHODS.values()), f"Trainer:{' '.join(_SUMS.values())}"]
    return private_names.missing("transformers", names)


def has(key: str) -> bool:
    return not private_names.missing(Trainer, [_METHODS[key]])


def _name(key: str) -> str:
    return _METHODS[key].partition("(")[0]


def get(trainer: Any, key: str) -> Any:
    return getattr(trainer, _name(key))


def replace(trainer: Any, key: str, value: Any) -> contextlib.AbstractContextManager[None]:
    return replaced(trainer, _name(key), value)


def wrap(trainer: Any, key: str, wrapper: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    return wrapped(trainer, _name(key), wrapper)


def running_loss(trainer: Any) -> Any:
    return getattr(trainer, _SUMS["_tr_loss"])


def sums(trainer: Any) -> dict[str, Any]:
    return {key: getattr(trainer, name) for key, name in _SUMS.items()}


def load_sums(trainer: Any, saved: dict[str, Any]) -> None:
    saved = {**saved, "_tr_loss": saved["_tr_loss"].to(running_loss(trainer)).clone()}
    vars(trainer).update({name: saved[key] for key, name in _SUMS.items()})


def saving_methods(trainer: Any) -> list[Any]:
    """Those that a subclass may override. None for one that is gone."""
    return [getattr(trainer, name, None) for name in ("_save", _name("save optimizer"), _name("save scaler"))]


def pushing_methods() -> list[str]:
    """Those that upload `output_dir`."""
    return [name for name in ("push_to_hub", "_push_from_checkpoint") if hasattr(Trainer, name)]


def save_model(trainer: Any, folder: str) -> None:
    """Without the flag, `save_model` would push to the Hub. Subclasses go by it too."""
    flagged = "_internal_call" in inspect.signature(Trainer.save_model).parameters
    with replaced(trainer.args, "push_to_hub", False):
        trainer.save_model(folder, **({"_internal_call": True} if flagged else {}))
