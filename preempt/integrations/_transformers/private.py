"""Every name that we use and transformers or TRL does not document.

These names may change in any release. `missing` looks for them before a training begins, so that we fall back
on public hooks and do not fail in the middle of a run. To support a new release, only this file has to
change. The other modules reach the Trainer's methods by their keys, through `has`, `get`, `replace` and
`wrap`.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

from transformers import Trainer

from preempt._base import private_names
from preempt._base.patches import replaced, wrapped

TESTED = "5.27"

# The Trainer's methods by our keys, each with the parameters that it must begin with.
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
# The running sums behind the Trainer's logged figures, which its checkpoint leaves out. The keys are stored,
# and never change. If transformers renames an attribute, change its value here.
_SUMS = {
    "_tr_loss": "_tr_loss",
    "_total_loss_scalar": "_total_loss_scalar",
    "_globalstep_last_logged": "_globalstep_last_logged",
    "_initial_global_step": "_initial_global_step",
    "current_flos": "current_flos",
}
# The state that TRL's trainers keep of their own. Each has only some of these. The keys are stored.
_TRL_ATTRIBUTES = {
    "micro_steps": "_step",
    "generations": "_buffered_inputs",
    "metrics": "_metrics",
    "tokens": "_total_train_tokens",
    "entropy_coef": "entropy_coef",
    "entropy": "_last_world_entropy",
}


def missing() -> list[str]:
    """Return the private names that the exact adapter needs, and that the installed transformers lacks."""
    methods = [f"Trainer.{method}" for method in _METHODS.values()]
    attributes = f"Trainer:{' '.join(_SUMS.values())}"
    return private_names.missing("transformers", [*methods, attributes])


def has(key: str) -> bool:
    """Return whether the Trainer has the method with this key."""
    return not private_names.missing(Trainer, [_METHODS[key]])


def get(trainer: Any, key: str) -> Any:
    """Return the trainer's method with this key."""
    return getattr(trainer, _method_name(key))


def replace(trainer: Any, key: str, value: Any) -> contextlib.AbstractContextManager[None]:
    """Replace a method until the result is closed."""
    return replaced(trainer, _method_name(key), value)


def wrap(trainer: Any, key: str, wrapper: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Send the calls of a method to `wrapper(original, ...)` until the result is closed."""
    return wrapped(trainer, _method_name(key), wrapper)


def _method_name(key: str) -> str:
    return _METHODS[key].partition("(")[0]


# The running sums.


def running_loss(trainer: Any) -> Any:
    """Return the tensor in which the Trainer adds up the loss since it last logged."""
    return getattr(trainer, _SUMS["_tr_loss"])


def sums(trainer: Any) -> dict[str, Any]:
    return {key: getattr(trainer, name) for key, name in _SUMS.items()}


def load_sums(trainer: Any, saved: dict[str, Any]) -> None:
    # The Trainer adds to the loss in place, so it gets a copy, on the device of its own tensor.
    saved = {**saved, "_tr_loss": saved["_tr_loss"].to(running_loss(trainer)).clone()}
    vars(trainer).update({name: saved[key] for key, name in _SUMS.items()})


# Saving and uploading.


def saving_methods(trainer: Any) -> list[Any]:
    """Return the private save methods that a subclass may override, with None for one that is missing."""
    names = ("_save", _method_name("save optimizer"), _method_name("save scaler"))
    return [getattr(trainer, name, None) for name in names]


def pushing_methods() -> list[str]:
    """Return the names of the Trainer's methods that upload `output_dir`."""
    return [name for name in ("push_to_hub", "_push_from_checkpoint") if hasattr(Trainer, name)]


def save_model(trainer: Any, folder: str) -> None:
    """Save the model as the Trainer does for a checkpoint, without pushing it to the Hub."""
    options = {}
    # This flag keeps `save_model` from pushing. Subclasses look at it too.
    if "_internal_call" in inspect.signature(Trainer.save_model).parameters:
        options["_internal_call"] = True
    with replaced(trainer.args, "push_to_hub", False):
        trainer.save_model(folder, **options)


# TRL.


def trl_state(trainer: Any) -> dict[str, Any]:
    """Return the state that a TRL trainer keeps of its own. For any other trainer, that is empty."""
    if not any(cls.__module__.startswith("trl.") for cls in type(trainer).__mro__):
        return {}
    buffer_name = _TRL_ATTRIBUTES["generations"]
    if hasattr(trainer.args, "steps_per_generation") and not hasattr(trainer, buffer_name):
        loss = "a run that stops between two generations is not exact"
        private_names.warn_of_missing("TRL", [buffer_name], loss, "TRL 1.20")
    return {key: vars(trainer)[name] for key, name in _TRL_ATTRIBUTES.items() if name in vars(trainer)}


def load_trl_state(trainer: Any, saved: dict[str, Any]) -> None:
    vars(trainer).update({_TRL_ATTRIBUTES[key]: value for key, value in saved.items()})
