"""Every name that we use and Lightning does not document. `missing` looks for them before a fit begins."""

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

# From the trainer. The other modules know these by their keys.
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
_RESTORERS = tuple(
    f"_checkpoint_connector.restore_{part}" for part in ("model", "datamodule", "callbacks", "training_state")
)
_ALSO = (
    "_accelerator_connector.is_distributed",
    "_checkpoint_connector._hpc_resume_path",
    "_checkpoint_connector._parse_ckpt_path",
    f"{_EPOCH}._results",
    f"{_EPOCH}.done",
    "fit_loop.done",
)
# By module, from the package. What follows a colon is an attribute of that class's instances.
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
# Attributes that are reset, or saved under their names. `_OF_METRICS` are mostly torchmetrics'.
_RESTART_FLAGS = ("_restarting", "_loaded_from_state_dict", "_resuming_from_checkpoint")
_OF_CALLBACKS = (
    "current_score",
    "_last_global_step_saved",
    "_last_checkpoint_saved",
    "_defer_save_until_validation",
)
_OF_METRICS = ("_update_count", "_computed", "_forward_cache", "has_reset")
# Older versions lack some of these, and have no use for them. From this version on, a missing one is a loss.
_NEWER_SINCE = (2, 6, 6)
_NEWER_PATHS = (f"{_EPOCH}._broadcast_sigterm_tensor", *(f"fit_loop.{name}" for name in _RESTART_FLAGS))
_NEWER_IN_MODULES = {
    "callbacks": (f"ModelCheckpoint:{' '.join(_OF_CALLBACKS)} _last_time_checked",),
    "loops.fit_loop": ("_FitLoop:_last_val_time",),
    _RESULT: (f"_ResultMetric:{' '.join(_OF_METRICS)}",),
}


@functools.cache
def installed() -> list[Any]:
    found = [name for name in _PACKAGES if importlib.util.find_spec(name.partition(".")[0])]
    if not found:
        raise ImportError("PreemptCallback needs Lightning: pip install 'preempt-slurm[lightning]'")
    return [importlib.import_module(name) for name in found]


def package(trainer: Any, module: str = "") -> Any:
    """The Lightning package that this trainer comes from, or a module in it."""
    root = next(each for each in installed() if isinstance(trainer, each.Trainer))
    return importlib.import_module(f"{root.__name__}.{module}") if module else root


def missing(trainer: Any) -> list[str]:
    root = package(trainer)
    newer = tuple(map(int, re.findall(r"\d+", root.__version__)[:3])) >= _NEWER_SINCE
    paths = (*_PATHS.values(), *_UNSAVED.values(), *_RESTORERS, *_ALSO, *(_NEWER_PATHS if newer else ()))
    found = private_names.missing(trainer, paths)
    for table in (_IN_MODULES, _NEWER_IN_MODULES if newer else {}):
        for module, names in table.items():
            found += private_names.missing(f"{root.__name__}.{module}", names)
    fabric = "lightning.fabric" if root.__name__ == _PACKAGES[0] else "lightning_fabric"
    found += private_names.missing(
        f"{fabric}.strategies.launchers.subprocess_script", ["_ChildProcessObserver._run"]
    )
    return found + private_names.missing(dist, ["distributed_c10d._resolve_process_group"])


def get(trainer: Any, key: str) -> Any:
    return operator.attrgetter(_PATHS[key])(trainer)


def put(trainer: Any, key: str, value: Any) -> None:
    setattr(*private_names.split(trainer, _PATHS[key]), value)


def replace(trainer: Any, key: str, value: Any) -> contextlib.AbstractContextManager[None]:
    return replaced(*private_names.split(trainer, _PATHS[key]), value)


def wrap(trainer: Any, key: str, wrapper: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    return wrapped(*private_names.split(trainer, _PATHS[key]), wrapper)


def _some(owner: Any, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: vars(owner)[name] for name in names if name in vars(owner)}


# Around a fit.


def intercept_calls(root: Any, wrapper: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Send every `fit`, `validate`, `test` and `predict` to `wrapper(stock, trainer, function, ...)`."""
    if private_names.missing(root, ["trainer.call._call_and_handle_interrupt"]):
        return contextlib.nullcontext()
    return wrapped(root.trainer.call, "_call_and_handle_interrupt", wrapper)


def stock_call(trainer: Any, function: Any, args: Any, kwargs: Any) -> Any:
    """Lightning's own way to run a function: through the launcher, and with its handling of exceptions."""
    stock = original_of(package(trainer, "trainer.call")._call_and_handle_interrupt)
    return stock(trainer, function, *args, **kwargs)


def is_trial(trainer: Any) -> bool:
    """Whether this fit is `fast_dev_run`'s or the `Tuner`'s, and so no training to save or resume."""
    return bool(trainer.fast_dev_run) or any(getattr(each, "_early_exit", 0) for each in trainer.callbacks)


def call_teardown_hooks(trainer: Any) -> None:
    call, stage = package(trainer, "trainer.call"), trainer.state.fn
    if trainer.datamodule is not None:
        trainer.datamodule.teardown(stage=stage)
    call._call_callback_hooks(trainer, "teardown", stage=stage)
    call._call_lightning_module_hook(trainer, "teardown", stage=stage)


@contextlib.contextmanager
def without_own_preemption(trainer: Any) -> Iterator[None]:
    """No handlers, no broadcast before each batch, and no search for another job's `hpc_ckpt_N`."""
    with (
        replace(trainer, "take signals", nothing),
        replaced(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor", nothing),
        wrapped(trainer._checkpoint_connector, "_parse_ckpt_path", _ignoring_hpc_files),
    ):
        yield


def _ignoring_hpc_files(parse: Any, stage: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
    asked = path == "hpc"
    with contextlib.nullcontext() if asked else subclassed(parse.__self__, _hpc_resume_path=None):
        return parse(stage, path, *args, **kwargs)


def hpc_file(trainer: Any) -> str | None:
    path: str | None = trainer._checkpoint_connector._hpc_resume_path
    return path


def wrap_script_launch(trainer: Any, wrapper: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Wrap the call in which `strategy="ddp"` starts the script again for the other ranks."""
    launcher, name = trainer.strategy.launcher, "_call_children_scripts"
    return wrapped(launcher, name, wrapper) if hasattr(launcher, name) else contextlib.nullcontext()


def launched_scripts(trainer: Any) -> list[Any]:
    return list(getattr(trainer.strategy.launcher, "procs", ()))


def mute_observers() -> contextlib.ExitStack:
    """Stop the threads that kill all ranks once one has exited with an error, until the result is closed."""
    undo = contextlib.ExitStack()
    for thread in threading.enumerate():
        if type(thread).__name__ == "_ChildProcessObserver":
            undo.enter_context(replaced(thread, "_run", lambda: False))
    return undo


# For the modes in which Lightning or submitit has the signals.


def wrap_signal_setup(undo: contextlib.ExitStack, module: Any, wrapper: Callable[..., Any]) -> list[str]:
    """Send each trainer's setting of handlers to `wrapper(stock, connector)`, or return what is missing."""
    attributes = "_SignalConnector:_original_handlers _accelerator_connector trainer"
    found = private_names.missing(module, ["_SignalConnector.register_signal_handlers", attributes])
    if not found:
        undo.enter_context(wrapped(module._SignalConnector, "register_signal_handlers", wrapper))
    return found


def cluster_environment(connector: Any) -> Any:
    return connector.trainer._accelerator_connector.cluster_environment


def restore_at_teardown(connector: Any, signum: int, handler: Any) -> None:
    connector._original_handlers[signum] = handler


_HANDLERS = ("_slurm_sigusr_handler_fn", "_sigterm_notifier_fn", "_sigterm_handler_fn")


def wrap_runs(
    undo: contextlib.ExitStack, module: Any, choose: Callable[..., Any], run: Callable[..., Any]
) -> list[str]:
    """Wrap how each rank picks its checkpoint and does a call's work, or return what is missing."""
    of_checkpoints = ("_select_ckpt_path", "_hpc_resume_path", "hpc_save_path")
    paths = [
        *(f"Trainer.{name}" for name in ("_run", "_run_stage")),
        *(f"_SignalConnector.{name}" for name in _HANDLERS),
        *(f"_CheckpointConnector.{name}" for name in of_checkpoints),
        "Trainer:_signal_connector _checkpoint_connector received_sigterm",
        "_SignalConnector:_original_handlers",
    ]
    found = private_names.missing(module, paths)
    if not found:
        undo.enter_context(wrapped(module._CheckpointConnector, "_select_ckpt_path", choose))
        undo.enter_context(wrapped(module.Trainer, "_run", run))
    return found


@contextlib.contextmanager
def redirecting_handlers(trainer: Any, on_warning: Any, on_sigterm: Any) -> Iterator[None]:
    """Change what the handlers do that the trainer is about to set. They need no broadcast then."""
    with contextlib.ExitStack() as undo:
        for name, handler in zip(_HANDLERS, (on_warning, on_sigterm, nothing), strict=True):
            undo.enter_context(replaced(trainer._signal_connector, name, handler))
        undo.enter_context(replaced(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor", nothing))
        yield


def sigterm_exit(trainer: Any, code: int) -> SystemExit:
    """What Lightning raises over a SIGTERM, but with an exit code. The signal's handler then stays."""
    trainer._signal_connector.received_sigterm = True
    trainer._signal_connector._original_handlers.pop(signal.SIGTERM, None)
    error: SystemExit = package(trainer, "utilities.exceptions").SIGTERMException(code)
    return error


def hiding_hpc_files(trainer: Any) -> contextlib.AbstractContextManager[None]:
    return subclassed(trainer._checkpoint_connector, _hpc_resume_path=None)


def next_hpc_file(trainer: Any) -> str:
    return str(trainer._checkpoint_connector.hpc_save_path(trainer.default_root_dir))


def rewind_validation(checkpoint: dict[str, Any]) -> None:
    """Make it look saved within a validation's first batch. From any other, metrics would be missing."""
    if progress := checkpoint["loops"]["fit_loop"].get("epoch_loop.val_loop.batch_progress"):
        done = progress["total"]["ready"] - progress["current"]["ready"]
        for key, before in (("total", done), ("current", 0)):
            progress[key].update(ready=before + 1, started=before + 1, processed=before, completed=before)
        progress["is_last_batch"] = False


# The loops.


def forget_restart(trainer: Any) -> None:
    """Turn off Lightning's own resume within an epoch, which skips hooks, validations and schedulers."""
    fit = trainer.fit_loop
    put(trainer, "loader states", [])
    for loop in (fit, fit.epoch_loop, fit.epoch_loop.val_loop):
        vars(loop).update(dict.fromkeys(_some(loop, _RESTART_FLAGS), False))


@contextlib.contextmanager
def never_done(trainer: Any) -> Iterator[None]:
    with subclassed(trainer.fit_loop, done=False), subclassed(trainer.fit_loop.epoch_loop, done=False):
        yield


def restore(trainer: Any, checkpoint: dict[str, Any]) -> None:
    with replace(trainer, "what was read", checkpoint):
        for path in _RESTORERS:
            operator.attrgetter(path)(trainer)()
    forget_restart(trainer)


def unsaved_state(trainer: Any) -> dict[str, Any]:
    return {key: operator.attrgetter(path)(trainer) for key, path in _UNSAVED.items()}


def load_unsaved_state(trainer: Any, state: dict[str, Any]) -> None:
    for key, path in _UNSAVED.items():
        setattr(*private_names.split(trainer, path), state[key])


def callback_state(callback: Any) -> dict[str, Any]:
    return _some(callback, _OF_CALLBACKS)


@contextlib.contextmanager
def wrap_checkpoint_files(callback: Any, write: Any, delete: Any) -> Iterator[None]:
    """Wrap how a `ModelCheckpoint` writes a file and deletes one. Both get `(stock, trainer, filepath)`."""
    with wrapped(callback, "_save_checkpoint", write), wrapped(callback, "_remove_checkpoint", delete):
        yield


def clocks(trainer: Any) -> dict[str, tuple[Any, str]]:
    """Where it says when a validation or save that goes by the clock last ran. The keys are stored."""
    found = {each.state_key: (each, "_last_time_checked") for each in trainer.checkpoint_callbacks}
    found["validation"] = trainer, "_last_val_time"
    return {key: (owner, name) for key, (owner, name) in found.items() if getattr(owner, name, None)}


def lottery_tickets(trainer: Any) -> dict[tuple[Any, str], torch.Tensor]:
    """The initial weights that `ModelPruning` goes back to, by the pruned module and the tensor's name."""
    return {
        tuple(each._parameters_to_prune[index]): getattr(layer["data"], name)
        for each in trainer.callbacks
        for layer in (getattr(each, "_original_layers", None) or {}).values()
        for index, name in layer["names"]
    }


def iterating(loaders: Any, stand_ins: list[Any], made: Callable[[Any], None]) -> Any:
    """Let a `CombinedLoader` take its batches from `stand_ins`, while users still see their own loaders."""
    stock = type(loaders).__iter__

    def begin(self: Any) -> Any:
        with replaced(self, "_flattened", stand_ins):
            stock(self)
        made(self._iterator)
        return self

    return subclassed(loaders, __iter__=begin)


def iterator_state(iterator: Any, ahead: int) -> dict[str, Any]:
    """Of a `CombinedLoader`'s iterator, without the batches that were fetched `ahead`."""
    return {**_some(iterator, ("_consumed",)), "_idx": iterator._idx - ahead}


def fetched_ahead(trainer: Any) -> int:
    """Where a loader has no length, Lightning looks ahead to find its end."""
    return len(getattr(get(trainer, "fetcher"), "batches", ()))


def fetcher_state(trainer: Any) -> tuple[int, bool]:
    """How many batches it has fetched, and whether that is all."""
    return get(trainer, "fetcher").fetched, get(trainer, "fetcher").done


def reopen_fetcher(trainer: Any, fetched: int, done: bool) -> None:
    fetcher = iter(get(trainer, "fetcher"))
    fetcher.fetched, fetcher.done = fetched, done


def move_in_epoch(trainer: Any, batches: int) -> None:
    counters = vars(trainer.fit_loop.epoch_loop.batch_progress.current)
    counters.update(dict.fromkeys(counters, batches))


# Metrics and loggers.


def metric_state(metric: Any) -> dict[str, Any]:
    """All that a torchmetrics `Metric` has gathered. Its `state_dict` is empty by default."""
    return _some(metric, (*metric._defaults, *_OF_METRICS))


def logged_state(trainer: Any) -> dict[str, Any]:
    """What `self.log` has gathered in this training epoch."""
    names = {id(module): name for name, module in trainer.lightning_module.named_modules()}
    state = {}
    for key, result in trainer.fit_loop.epoch_loop._results.items():
        meta, sync = result.meta, result.meta.sync
        if result.is_tensor or id(result.value) in names:
            fields = {name: value for name, value in vars(meta).items() if name != "_sync"}
            state[key] = {
                "meta": {**fields, "reduce_fx": meta.reduce_fx.__name__},
                "builtin": meta.reduce_fx in (sum, min, max),
                "sync": (sync.should, sync.rank_zero_only, sync.group and sync.group.group_name),
                "metric": None if result.is_tensor else names[id(result.value)],
                "values": metric_state(result),
            }
    return state


def load_logged_state(trainer: Any, state: dict[str, Any]) -> None:
    module, results = package(trainer, _RESULT), trainer.fit_loop.epoch_loop._results
    results.clear()
    for key, saved in state.items():
        meta, (should, rank_zero_only, group) = module._Metadata(**saved["meta"]), saved["sync"]
        if saved["builtin"]:
            meta.reduce_fx = {torch.sum: sum, torch.min: min, torch.max: max}[meta.reduce_fx]
        meta.sync = module._Sync(
            fn=trainer.strategy.reduce,
            _should=should and trainer._accelerator_connector.is_distributed,
            rank_zero_only=rank_zero_only,
            _group=group and vars(dist.distributed_c10d)["_resolve_process_group"](group),
        )
        results[key] = result = module._ResultMetric(meta, saved["metric"] is None)
        vars(result).update(saved["values"])
        if saved["metric"] is not None:
            result.value = trainer.lightning_module.get_submodule(saved["metric"])


def suggest_run_id(logger: Any, run_id: str) -> None:
    """To a `WandbLogger` or an `MLFlowLogger` that has none."""
    if hasattr(logger, "_wandb_init"):
        logger._wandb_init["id"] = logger._wandb_init.get("id") or run_id
    elif getattr(logger, "_run_id", "") is None:
        logger._run_id = run_id


def mlflow_client(logger: Any) -> Any:
    """Unlike `logger.experiment`, this starts no run."""
    return getattr(logger, "_mlflow_client", None)


def mlflow_run_id(logger: Any) -> str | None:
    """Unlike `logger.run_id`, this does not call the server."""
    return getattr(logger, "_run_id", None)


def has_version_folder(logger: Any) -> bool:
    return hasattr(logger, "_version") and hasattr(logger, "_experiment")


def chosen_folder(logger: Any) -> str | None:
    """None unless the logger has picked its version."""
    return None if logger._version is None else getattr(logger, "log_dir", None)


def set_version(logger: Any, version: int | str) -> None:
    if logger._experiment is not None and logger._version != version:
        logger.finalize("success")
        logger._experiment = None
    logger._version = version


@contextlib.contextmanager
def keeping_csv_files(trainer: Any) -> Iterator[None]:
    """A `CSVLogger` deletes the metrics.csv that it finds in its folder."""
    writer = package(trainer, "loggers.csv_logs").ExperimentWriter
    writer._check_log_dir_exists = nothing
    try:
        yield
    finally:
        del writer._check_log_dir_exists  # It inherits the real one.
