"""Every name that we use and Lightning does not document.

These names may change in any release of Lightning. Keeping them in one file has two benefits. `missing` can
look for all of them before a fit begins, so that we fall back on public hooks and do not fail in the middle
of a run. And to support a new release, only this file has to change.

The tables come first. `private_names.missing` explains how their entries are written. The other modules reach
the entries of the first table by their keys, through `get`, `put`, `replace` and `wrap`. All other private
names are behind the functions further down.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import operator
import re
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from preempt._base import private_names
from preempt._base.patches import nothing, original_of, replaced, subclassed, wrapped

TESTED = "2.4 to 2.6"
_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_EPOCH = "fit_loop.epoch_loop"
_VAL = f"{_EPOCH}.val_loop"
_RESULT = "trainer.connectors.logger_connector.result"

# Attributes and methods, as paths from the trainer. The other modules know them by their keys.
_PATHS = {
    "connect": "strategy.setup_environment",
    "launcher": "strategy._launcher",
    "take signals": "_signal_connector.register_signal_handlers",
    "read": "_checkpoint_connector.resume_start",
    "what was read": "_checkpoint_connector._loaded_checkpoint",
    "dump": "_checkpoint_connector.dump_checkpoint",
    "restore optimizers": "_checkpoint_connector.restore_training_state",
    "run stage": "_run_stage",
    "sanity check": "_run_sanity_check",
    "run epochs": "fit_loop.run",
    "begin epoch": "fit_loop.on_advance_start",
    "epoch": "fit_loop.epoch_progress.current.processed",
    "current epoch": "fit_loop.epoch_progress.current.completed",
    "load data": "fit_loop.setup_data",
    "data is loaded": "fit_loop._load_combined_loader_states",
    "restarting": "fit_loop._restarting",
    "loader states": "fit_loop._combined_loader_states_to_load",
    "loaders": "fit_loop._combined_loader",
    "fetcher": "fit_loop._data_fetcher",
    "run batch": f"{_EPOCH}.advance",
    "batches of the epoch": f"{_EPOCH}.batch_progress.current.ready",
    "batches of the run": f"{_EPOCH}.batch_progress.total.ready",
    "validation is due": f"{_EPOCH}._should_check_val_fx",
    "epoch has validation": f"{_EPOCH}._should_check_val_epoch",
    "validate": f"{_EPOCH}.val_loop.run",
    "load validation data": f"{_EPOCH}.val_loop.setup_data",
    "validation loaders": f"{_EPOCH}.val_loop._combined_loader",
}
# Plain values that steer the loops, and that Lightning's checkpoint leaves out. The keys are stored, and
# never change. If Lightning renames one, change its path.
_UNSAVED = {
    "should_stop": "should_stop",
    "fit_loop._restarting": "fit_loop._restarting",
    "fit_loop.epoch_loop.val_loop._has_run": f"{_VAL}._has_run",
    "fit_loop.epoch_loop.val_loop._last_val_dl_reload_epoch": f"{_VAL}._last_val_dl_reload_epoch",
    "fit_loop.epoch_loop.val_loop._seen_batches_per_dataloader": f"{_VAL}._seen_batches_per_dataloader",
    "_logger_connector._callback_metrics": "_logger_connector._callback_metrics",
    "_logger_connector._logged_metrics": "_logger_connector._logged_metrics",
    "_logger_connector._progress_bar_metrics": "_logger_connector._progress_bar_metrics",
    "_logger_connector._first_loop_iter": "_logger_connector._first_loop_iter",
    "_logger_connector._current_fx": "_logger_connector._current_fx",
}
# The methods that apply a loaded checkpoint, in the order in which Lightning calls them.
_RESTORERS = tuple(
    f"_checkpoint_connector.restore_{part}" for part in ("model", "datamodule", "callbacks", "training_state")
)
# Further paths from the trainer, which the functions below use directly.
_OTHER_PATHS = (
    "_accelerator_connector.is_distributed",
    "_checkpoint_connector._hpc_resume_path",
    "_checkpoint_connector._parse_ckpt_path",
    f"{_EPOCH}._results",
    f"{_EPOCH}.done",
    "fit_loop.done",
)
# Names in Lightning's modules, by module. What follows a colon are attributes of that class's instances.
_IN_MODULES = {
    "trainer.call": ("_call_and_handle_interrupt", "_call_callback_hooks", "_call_lightning_module_hook"),
    _RESULT: ("_Metadata:_sync", "_Sync:_should _group", "_ResultMetric:has_reset is_tensor _defaults"),
    "strategies.launchers.subprocess_script": (
        "_SubprocessScriptLauncher._call_children_scripts",
        "_SubprocessScriptLauncher:procs",
    ),
    "loggers.csv_logs": ("ExperimentWriter._check_log_dir_exists", "CSVLogger:_version _experiment"),
    "loggers.tensorboard": ("TensorBoardLogger:_version _experiment",),
    "loops.fetchers": ("_PrefetchDataFetcher:fetched done batches",),
    "utilities.combined_loader": (
        "CombinedLoader:_flattened _iterator",
        "_ModeIterator:_idx",
        "_MaxSizeCycle:_consumed",
    ),
    "callbacks": (
        "ModelCheckpoint._save_checkpoint",
        "ModelCheckpoint._remove_checkpoint",
        "LearningRateFinder:_early_exit",
        "BatchSizeFinder:_early_exit",
        "ModelPruning:_original_layers _parameters_to_prune",
    ),
}
# The attributes by which a loop knows that it is resuming. `forget_restart` clears them.
_RESTART_FLAGS = ("_restarting", "_loaded_from_state_dict", "_resuming_from_checkpoint")
# Attributes of checkpoint callbacks and of metrics that no `state_dict` has. They are stored by these names.
_CALLBACK_ATTRIBUTES = (
    "current_score",
    "_last_global_step_saved",
    "_last_checkpoint_saved",
    "_defer_save_until_validation",
)
_METRIC_ATTRIBUTES = ("_update_count", "_computed", "_forward_cache", "has_reset")
# Older versions lack some of the following names, and have no use for them. We require them from this one on.
_NEWER_SINCE = (2, 6, 6)
_NEWER_PATHS = (f"{_EPOCH}._broadcast_sigterm_tensor", *(f"fit_loop.{name}" for name in _RESTART_FLAGS))
_NEWER_IN_MODULES = {
    "callbacks": (f"ModelCheckpoint:{' '.join(_CALLBACK_ATTRIBUTES)} _last_time_checked",),
    "loops.fit_loop": ("_FitLoop:_last_val_time",),
    _RESULT: (f"_ResultMetric:{' '.join(_METRIC_ATTRIBUTES)}",),
}
# The methods that Lightning's handlers call: one for the warning, and two for SIGTERM.
_HANDLERS = ("_slurm_sigusr_handler_fn", "_sigterm_notifier_fn", "_sigterm_handler_fn")


@functools.cache
def installed() -> list[Any]:
    """Import and return the installed Lightning packages. Lightning is published under two names."""
    found = [name for name in _PACKAGES if importlib.util.find_spec(name.partition(".")[0])]
    if not found:
        raise ImportError("PreemptCallback needs Lightning: pip install 'preempt-slurm[lightning]'")
    return [importlib.import_module(name) for name in found]


def package(trainer: Any, module: str = "") -> Any:
    """Return the Lightning package that this trainer comes from, or a module in it."""
    root = next(each for each in installed() if isinstance(trainer, each.Trainer))
    if module:
        return importlib.import_module(f"{root.__name__}.{module}")
    return root


def missing(trainer: Any) -> list[str]:
    """Return the private names that the exact adapter needs, and that this trainer's Lightning lacks."""
    root = package(trainer)
    paths = [*_PATHS.values(), *_UNSAVED.values(), *_RESTORERS, *_OTHER_PATHS]
    in_modules = [*_IN_MODULES.items()]
    version = tuple(int(number) for number in re.findall(r"\d+", root.__version__)[:3])
    if version >= _NEWER_SINCE:
        paths += _NEWER_PATHS
        in_modules += _NEWER_IN_MODULES.items()

    found = private_names.missing(trainer, paths)
    for module, names in in_modules:
        found += private_names.missing(f"{root.__name__}.{module}", names)
    fabric = "lightning.fabric" if root.__name__ == "lightning.pytorch" else "lightning_fabric"
    launcher_module = f"{fabric}.strategies.launchers.subprocess_script"
    found += private_names.missing(launcher_module, ["_ChildProcessObserver._run"])
    found += private_names.missing(dist, ["distributed_c10d._resolve_process_group"])
    return found


def get(trainer: Any, key: str) -> Any:
    """Return the attribute or method that has this key in the first table."""
    return operator.attrgetter(_PATHS[key])(trainer)


def put(trainer: Any, key: str, value: Any) -> None:
    """Set an attribute for good."""
    setattr(*private_names.split(trainer, _PATHS[key]), value)


def replace(trainer: Any, key: str, value: Any) -> contextlib.AbstractContextManager[None]:
    """Set an attribute or method until the result is closed."""
    return replaced(*private_names.split(trainer, _PATHS[key]), value)


def wrap(trainer: Any, key: str, wrapper: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Send the calls of a method to `wrapper(original, ...)` until the result is closed."""
    return wrapped(*private_names.split(trainer, _PATHS[key]), wrapper)


def _existing_attributes(owner: Any, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: vars(owner)[name] for name in names if name in vars(owner)}


# Around a fit.


def intercept_calls(root: Any, wrapper: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Send every `fit`, `validate`, `test` and `predict` to `wrapper(original, trainer, function, ...)`."""
    if private_names.missing(root, ["trainer.call._call_and_handle_interrupt"]):
        return contextlib.nullcontext()
    return wrapped(root.trainer.call, "_call_and_handle_interrupt", wrapper)


def launch_call(trainer: Any, function: Any, args: Any, kwargs: Any) -> Any:
    """Run a function in Lightning's own way: through the launcher, and with its handling of exceptions."""
    original = original_of(package(trainer, "trainer.call")._call_and_handle_interrupt)
    return original(trainer, function, *args, **kwargs)


def is_trial(trainer: Any) -> bool:
    """Return whether this fit is for `fast_dev_run` or the `Tuner`. Those are not saved or resumed."""
    if trainer.fast_dev_run:
        return True
    return any(getattr(callback, "_early_exit", False) for callback in trainer.callbacks)


def call_teardown_hooks(trainer: Any) -> None:
    """Call `teardown` on the data module, the callbacks and the module, as Lightning does after a fit."""
    call = package(trainer, "trainer.call")
    stage = trainer.state.fn
    if trainer.datamodule is not None:
        trainer.datamodule.teardown(stage=stage)
    call._call_callback_hooks(trainer, "teardown", stage=stage)
    call._call_lightning_module_hook(trainer, "teardown", stage=stage)


@contextlib.contextmanager
def without_auto_requeue(trainer: Any) -> Iterator[None]:
    """Turn off Lightning's signal handlers, its broadcast before each batch, and its search for HPC files."""
    with (
        replace(trainer, "take signals", nothing),
        replaced(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor", nothing),
        wrapped(trainer._checkpoint_connector, "_parse_ckpt_path", _parse_without_hpc_files),
    ):
        yield


def _parse_without_hpc_files(original: Any, stage: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
    """An HPC checkpoint may be another job's, so it is loaded only if the user asks for it."""
    if path == "hpc":
        return original(stage, path, *args, **kwargs)
    with subclassed(original.__self__, _hpc_resume_path=None):
        return original(stage, path, *args, **kwargs)


def hpc_file(trainer: Any) -> str | None:
    """Return the HPC checkpoint that Lightning would resume from, if there is one."""
    path: str | None = trainer._checkpoint_connector._hpc_resume_path
    return path


def wrap_script_launch(trainer: Any, wrapper: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Wrap the call in which `strategy="ddp"` starts the script again for the other ranks."""
    launcher = trainer.strategy.launcher
    if not hasattr(launcher, "_call_children_scripts"):
        return contextlib.nullcontext()
    return wrapped(launcher, "_call_children_scripts", wrapper)


def launched_scripts(trainer: Any) -> list[Any]:
    """Return the `Popen` of each rank that this process has started in that way."""
    return list(getattr(trainer.strategy.launcher, "procs", ()))


def pause_child_observers() -> contextlib.ExitStack:
    """Until the result is closed, keep Lightning from killing all ranks when one exits with an error."""
    patches = contextlib.ExitStack()
    for thread in threading.enumerate():
        if type(thread).__name__ == "_ChildProcessObserver":
            patches.enter_context(replaced(thread, "_run", lambda: False))
    return patches


# For the modes in which Lightning or submitit has the signals.


def wrap_signal_setup(patches: contextlib.ExitStack, module: Any, wrapper: Callable[..., Any]) -> list[str]:
    """Have each trainer set its handlers through `wrapper(original, connector)`.

    Returns the names that are missing for that. If there are any, nothing is patched.
    """
    attributes = "_SignalConnector:_original_handlers _accelerator_connector trainer"
    absent = private_names.missing(module, ["_SignalConnector.register_signal_handlers", attributes])
    if not absent:
        patches.enter_context(wrapped(module._SignalConnector, "register_signal_handlers", wrapper))
    return absent


def cluster_environment(connector: Any) -> Any:
    """Return the `ClusterEnvironment` of a signal connector's trainer."""
    return connector.trainer._accelerator_connector.cluster_environment


def restore_at_teardown(connector: Any, signum: int, handler: Any) -> None:
    """Have Lightning set `handler` when it gives up the signal."""
    connector._original_handlers[signum] = handler


def wrap_runs(
    patches: contextlib.ExitStack, module: Any, choose: Callable[..., Any], run: Callable[..., Any]
) -> list[str]:
    """Wrap how each rank picks its checkpoint with `choose`, and how it does a call's work with `run`.

    Returns the names that are missing for that. If there are any, nothing is patched.
    """
    checkpoint_members = ("_select_ckpt_path", "_hpc_resume_path", "hpc_save_path")
    paths = [
        *(f"Trainer.{name}" for name in ("_run", "_run_stage")),
        *(f"_SignalConnector.{name}" for name in _HANDLERS),
        *(f"_CheckpointConnector.{name}" for name in checkpoint_members),
        "Trainer:_signal_connector _checkpoint_connector received_sigterm",
        "_SignalConnector:_original_handlers",
    ]
    absent = private_names.missing(module, paths)
    if not absent:
        patches.enter_context(wrapped(module._CheckpointConnector, "_select_ckpt_path", choose))
        patches.enter_context(wrapped(module.Trainer, "_run", run))
    return absent


@contextlib.contextmanager
def redirecting_handlers(trainer: Any, on_warning: Any, on_sigterm: Any) -> Iterator[None]:
    """Make the handlers that the trainer is about to set call ours. Its broadcast is then not needed."""
    with contextlib.ExitStack() as patches:
        for name, handler in zip(_HANDLERS, (on_warning, on_sigterm, nothing), strict=True):
            patches.enter_context(replaced(trainer._signal_connector, name, handler))
        patches.enter_context(replaced(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor", nothing))
        yield


def sigterm_exit(trainer: Any, code: int) -> SystemExit:
    """Return the exception that Lightning raises over a SIGTERM, but with an exit code.

    Lightning will also leave the present handler of SIGTERM in place, so that one cannot kill the exit.
    """
    trainer._signal_connector.received_sigterm = True
    trainer._signal_connector._original_handlers.pop(signal.SIGTERM, None)
    error: SystemExit = package(trainer, "utilities.exceptions").SIGTERMException(code)
    return error


def hiding_hpc_files(trainer: Any) -> contextlib.AbstractContextManager[None]:
    """Until the result is closed, Lightning finds no HPC checkpoint."""
    return subclassed(trainer._checkpoint_connector, _hpc_resume_path=None)


def next_hpc_file(trainer: Any) -> str:
    """Return the path that Lightning would give its next HPC checkpoint."""
    return str(trainer._checkpoint_connector.hpc_save_path(trainer.default_root_dir))


def rewind_validation(checkpoint: dict[str, Any]) -> None:
    """Make a checkpoint from the middle of a validation look as if it was saved in its first batch.

    Lightning would otherwise go on from the middle, and its metrics would lack the earlier batches.
    """
    progress = checkpoint["loops"]["fit_loop"].get("epoch_loop.val_loop.batch_progress")
    if not progress:
        return
    in_earlier_validations = progress["total"]["ready"] - progress["current"]["ready"]
    for key, done in (("total", in_earlier_validations), ("current", 0)):
        progress[key].update(ready=done + 1, started=done + 1, processed=done, completed=done)
    progress["is_last_batch"] = False


# The loops.


def forget_restart(trainer: Any) -> None:
    """Turn off Lightning's own resume within an epoch, which skips hooks, validations and schedulers."""
    fit_loop = trainer.fit_loop
    put(trainer, "loader states", [])
    for loop in (fit_loop, fit_loop.epoch_loop, fit_loop.epoch_loop.val_loop):
        for name in _existing_attributes(loop, _RESTART_FLAGS):
            vars(loop)[name] = False


@contextlib.contextmanager
def never_done(trainer: Any) -> Iterator[None]:
    """Make the loops over epochs and batches run, whatever their counters say."""
    with subclassed(trainer.fit_loop, done=False), subclassed(trainer.fit_loop.epoch_loop, done=False):
        yield


def restore(trainer: Any, checkpoint: dict[str, Any]) -> None:
    """Have Lightning apply `checkpoint` to the model, the data module, the callbacks and the loops."""
    with replace(trainer, "what was read", checkpoint):
        for path in _RESTORERS:
            operator.attrgetter(path)(trainer)()
    forget_restart(trainer)


def unsaved_state(trainer: Any) -> dict[str, Any]:
    """Return the values that steer the loops, and that Lightning's checkpoint leaves out."""
    return {key: operator.attrgetter(path)(trainer) for key, path in _UNSAVED.items()}


def load_unsaved_state(trainer: Any, state: dict[str, Any]) -> None:
    for key, path in _UNSAVED.items():
        setattr(*private_names.split(trainer, path), state[key])


# Callbacks.


def callback_state(callback: Any) -> dict[str, Any]:
    """Return the attributes of a checkpoint callback that its `state_dict` leaves out."""
    return _existing_attributes(callback, _CALLBACK_ATTRIBUTES)


@contextlib.contextmanager
def wrap_checkpoint_files(callback: Any, write: Any, delete: Any) -> Iterator[None]:
    """Wrap how a `ModelCheckpoint` writes and deletes a file. Both get `(original, trainer, filepath)`."""
    with wrapped(callback, "_save_checkpoint", write), wrapped(callback, "_remove_checkpoint", delete):
        yield


def clocks(trainer: Any) -> dict[str, tuple[Any, str]]:
    """Find the attributes that say when a validation or save with a time interval last ran.

    Returns the object and the attribute's name for each that is in use. The keys are stored.
    """
    found = {each.state_key: (each, "_last_time_checked") for each in trainer.checkpoint_callbacks}
    found["validation"] = trainer, "_last_val_time"
    return {key: (owner, name) for key, (owner, name) in found.items() if getattr(owner, name, None)}


def lottery_tickets(trainer: Any) -> dict[tuple[Any, str], torch.Tensor]:
    """Return the initial weights that `ModelPruning` goes back to, by pruned module and tensor name."""
    weights = {}
    for callback in trainer.callbacks:
        layers = getattr(callback, "_original_layers", None) or {}
        for layer in layers.values():
            for index, name in layer["names"]:
                weights[tuple(callback._parameters_to_prune[index])] = getattr(layer["data"], name)
    return weights


# Loaders.


def iterating(combined: Any, iterables: list[Any], on_iterator: Callable[[Any], None]) -> Any:
    """Let a `CombinedLoader` take its batches from `iterables`, while users still see their own loaders.

    `on_iterator` gets each iterator that the `CombinedLoader` makes. Closing the result undoes the patch.
    """
    original = type(combined).__iter__

    def begin_pass(self: Any) -> Any:
        with replaced(self, "_flattened", iterables):
            original(self)
        on_iterator(self._iterator)
        return self

    return subclassed(combined, __iter__=begin_pass)


def iterator_state(iterator: Any, ahead: int) -> dict[str, Any]:
    """Return the state of a `CombinedLoader`'s iterator, without the batches that were fetched `ahead`."""
    return {**_existing_attributes(iterator, ("_consumed",)), "_idx": iterator._idx - ahead}


def fetched_ahead(trainer: Any) -> int:
    """Return how many batches Lightning has fetched ahead, which it does if a loader has no length."""
    return len(getattr(get(trainer, "fetcher"), "batches", ()))


def fetcher_state(trainer: Any) -> tuple[int, bool]:
    """Return how many batches Lightning's fetcher has fetched in this epoch, and whether that is all."""
    fetcher = get(trainer, "fetcher")
    return fetcher.fetched, fetcher.done


def reopen_fetcher(trainer: Any, fetched: int, done: bool) -> None:
    """Have the fetcher open the loaders again, and give it this state."""
    fetcher = iter(get(trainer, "fetcher"))
    fetcher.fetched = fetched
    fetcher.done = done


def move_in_epoch(trainer: Any, batches: int) -> None:
    """Set all of Lightning's counts of this epoch's batches to `batches`."""
    counters = vars(trainer.fit_loop.epoch_loop.batch_progress.current)
    counters.update(dict.fromkeys(counters, batches))


# Metrics.


def metric_state(metric: Any) -> dict[str, Any]:
    """Return all that a torchmetrics `Metric` has gathered. Its `state_dict` is empty by default."""
    return _existing_attributes(metric, (*metric._defaults, *_METRIC_ATTRIBUTES))


def logged_state(trainer: Any) -> dict[str, Any]:
    """Return what `self.log` has gathered in this training epoch, as plain values. The keys are stored.

    Functions, process groups and logged `Metric` objects cannot be stored, so we store their names.
    """
    module_names = {id(module): name for name, module in trainer.lightning_module.named_modules()}
    state = {}
    for key, result in trainer.fit_loop.epoch_loop._results.items():
        meta = result.meta
        sync = meta.sync
        if result.is_tensor:
            metric_name = None
        elif id(result.value) in module_names:
            metric_name = module_names[id(result.value)]
        else:
            continue  # The metric is no part of the module, so a resumed run could not find it.
        fields = {name: value for name, value in vars(meta).items() if name != "_sync"}
        group_name = sync.group and sync.group.group_name
        state[key] = {
            "meta": {**fields, "reduce_fx": meta.reduce_fx.__name__},
            "builtin": meta.reduce_fx in (sum, min, max),
            "sync": (sync.should, sync.rank_zero_only, group_name),
            "metric": metric_name,
            "values": metric_state(result),
        }
    return state


def load_logged_state(trainer: Any, state: dict[str, Any]) -> None:
    """Rebuild Lightning's results of this epoch from what `logged_state` has returned."""
    result_module = package(trainer, _RESULT)
    results = trainer.fit_loop.epoch_loop._results
    results.clear()
    for key, saved in state.items():
        meta = result_module._Metadata(**saved["meta"])
        if saved["builtin"]:  # Lightning has turned the name into torch's function, but it was Python's.
            meta.reduce_fx = {torch.sum: sum, torch.min: min, torch.max: max}[meta.reduce_fx]
        should_sync, rank_zero_only, group_name = saved["sync"]
        meta.sync = result_module._Sync(
            fn=trainer.strategy.reduce,
            _should=should_sync and trainer._accelerator_connector.is_distributed,
            rank_zero_only=rank_zero_only,
            _group=group_name and vars(dist.distributed_c10d)["_resolve_process_group"](group_name),
        )
        is_tensor = saved["metric"] is None
        result = result_module._ResultMetric(meta, is_tensor)
        results[key] = result
        vars(result).update(saved["values"])
        if not is_tensor:
            result.value = trainer.lightning_module.get_submodule(saved["metric"])


# Loggers.


def suggest_run_id(logger: Any, run_id: str) -> None:
    """Give this id to a `WandbLogger` or an `MLFlowLogger`, unless it has one."""
    if hasattr(logger, "_wandb_init"):
        if not logger._wandb_init.get("id"):
            logger._wandb_init["id"] = run_id
    elif getattr(logger, "_run_id", "") is None:
        logger._run_id = run_id


def mlflow_client(logger: Any) -> Any:
    """Return the logger's `MlflowClient`, or None. Unlike `logger.experiment`, this starts no run."""
    return getattr(logger, "_mlflow_client", None)


def mlflow_run_id(logger: Any) -> str | None:
    """Return the id of the logger's run, if it has one. Unlike `logger.run_id`, this calls no server."""
    return getattr(logger, "_run_id", None)


def has_version_folder(logger: Any) -> bool:
    """Return whether a logger writes into a `version_N` folder, as `CSVLogger` does."""
    return hasattr(logger, "_version") and hasattr(logger, "_experiment")


def chosen_folder(logger: Any) -> str | None:
    """Return the logger's folder, or None if it has not picked its version. This does not make it pick."""
    if logger._version is None:
        return None
    return getattr(logger, "log_dir", None)


def set_version(logger: Any, version: int | str) -> None:
    """Move a logger to another version. If it has opened files in its present folder, they are closed."""
    if logger._experiment is not None and logger._version != version:
        logger.finalize("success")
        logger._experiment = None
    logger._version = version


@contextlib.contextmanager
def keeping_csv_files(trainer: Any) -> Iterator[None]:
    """Keep a `CSVLogger` from deleting the metrics.csv that it finds in its folder."""
    writer_class = package(trainer, "loggers.csv_logs").ExperimentWriter
    writer_class._check_log_dir_exists = nothing
    try:
        yield
    finally:
        del writer_class._check_log_dir_exists  # The class inherits the real method.
