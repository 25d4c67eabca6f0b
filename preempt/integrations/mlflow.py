"""Keeps one MLflow run over all attempts of a job, with each step logged once.

MLflow's calls block, and they raise when its server is down. Training must not depend on that. MLflow's own
functions, Lightning's logger and the Trainer's callback all end in a few methods of `MlflowClient`, so we
wrap those methods. What is logged to our run is then written to a file (see `_tracker_rows.py`), and sent by
a thread (see `_mlflow_sender.py`).

We set the run's status when the guard closes, because only the guard can tell a stop from a crash.

In this file, `stock` is always the original of a function that we stand in for.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import inspect
import os
import threading
import time
import types
import uuid
from collections.abc import Callable
from typing import Any

import mlflow
from mlflow.entities import Run, RunData, RunInfo
from mlflow.environment_variables import MLFLOW_ENABLE_ASYNC_LOGGING
from mlflow.utils.async_logging.run_operations import RunOperations

from preempt._base.log import log
from preempt._base.outcome import AGAIN, FAILED, Outcome
from preempt._base.patches import nothing, replaced, wrapped
from preempt._base.this_rank import likely_rank
from preempt._base.waits import waits
from preempt._training.observers import Observer
from preempt.guard import Guard, attempt_of
from preempt.integrations._mlflow_sender import MlflowSender
from preempt.integrations._tracker_rows import Row, RowFile
from preempt.integrations._trackers import call_on_a_thread, store_id, stored_id, wait_for_tracker

__all__ = ["start_run"]

_LOGGING_METHODS = ("log_metric", "log_batch", "log_param", "set_tag")
_UPLOAD_METHODS = ("log_artifact", "log_artifacts", "log_inputs")
_LINKS = ("model_id", "dataset_name", "dataset_digest")
"""The fields with which a metric may name its model and its dataset."""
_followed: dict[str, _MlflowRun] = {}
"""The runs that we look after in this process, by the id that the script knows."""


def start_run(guard: Guard, /, **options: Any) -> Any:
    """Start or continue the one MLflow run to which all attempts of this training log.

    Call this in place of `mlflow.start_run`, on every rank, after `guard.resume()`. Then log as you always
    do. Each step is logged once, even if the job repeats it after a kill. A stop leaves the run SCHEDULED if
    the job is to come back. If the server is down, training goes on, and what is logged is sent later.

    Args:
        guard: The open guard of the training.
        **options: The arguments of `mlflow.start_run`. By default, `run_id` is that of the earlier attempts.

    Returns:
        The active run, which works in a `with` block. Ranks other than 0 get a stand-in, which ignores what
        is logged to it.

    Raises:
        Exception: Whatever `mlflow.start_run` raises, for example if another run is active.

    Example:
        Log the loss of each step::

            guard.resume(model=model, optimizer=optimizer)
            with preempt.integrations.mlflow.start_run(guard, run_name="gpt"):
                for batch in guard.batches(loader):
                    mlflow.log_metric("loss", train_step(batch), step=guard.steps)
                    guard.step()
    """
    if likely_rank() != 0:
        return _start_silent_run(mlflow.start_run)
    earlier_id, is_reachable = find_run(guard, mlflow.MlflowClient())
    return start(guard, earlier_id, is_reachable, mlflow.start_run, **options)


def find_run(guard: Guard, client: Any) -> tuple[str | None, bool]:
    """Return the id of the run to which earlier attempts have logged, and whether the server answers.

    The id is None if there is no such run, or if it has been deleted from the server.
    """
    run_id = stored_id(attempt_of(guard).dir, "mlflow")

    def ask_server() -> str | None:
        client.search_experiments(max_results=1)  # This tests the server even if we have no run to ask for.
        if run_id is not None and _exists_on_server(client, run_id):
            return run_id
        return None

    try:
        return call_on_a_thread(ask_server).result(3 * waits.tracker_s), True
    except Exception as error:
        log.warning("MLflow cannot be reached, so what is logged is kept for later: %r", error)
        return run_id, False


def _exists_on_server(client: Any, run_id: str) -> bool:
    try:
        run = client.get_run(run_id)
    except mlflow.MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return False
    return bool(run.info.lifecycle_stage == "active")  # The other stage is "deleted".


def start(
    guard: Guard, earlier_id: str | None, is_reachable: bool, stock: Callable[..., Any], /, **options: Any
) -> Any:
    """Stand in for `mlflow.start_run` on rank 0. `earlier_id` and `is_reachable` come from `find_run`."""
    run_id = options.pop("run_id", None) or os.environ.pop("MLFLOW_RUN_ID", None) or earlier_id
    if is_reachable:
        active = stock(run_id=run_id, **options)
        follow(guard, mlflow.MlflowClient(), active.info.run_id)
        return active
    if run_id:
        active = _start_without_server(stock, run_id)
        follow(guard, mlflow.MlflowClient(), run_id)
        return active
    # Only the server can give a new run its id. The script gets a temporary one, which we translate.
    temporary_id = uuid.uuid4().hex
    active = _start_without_server(stock, temporary_id)
    follow(guard, mlflow.MlflowClient(), temporary_id, create=lambda: stock(**options).info.run_id)
    return active


def follow(guard: Guard, client: Any, run_id: str, create: Callable[[], str] | None = None) -> None:
    """Look after a run. With `create`, `run_id` is a temporary id for the run that `create` will make."""
    if run_id in _followed:
        _followed[run_id].close()
    _followed[run_id] = _MlflowRun(guard, client, run_id, create)


def _empty_run(run_id: str) -> Run:
    """Return what the server would say about a run that has just begun."""
    now_ms = int(time.time() * 1000)
    return Run(RunInfo(run_id, "0", "", "RUNNING", now_ms, None, "active"), RunData())


def _start_without_server(stock: Callable[..., Any], run_id: str) -> Any:
    """Give MLflow an active run, since `mlflow.log_metric` and its like would otherwise start one."""
    with wrapped(mlflow.MlflowClient, "create_run", lambda *_, **__: _empty_run(run_id)):
        return stock(experiment_id="0", nested=True, log_system_metrics=False)


def _wrap_client(run_id: str, name: str, handle: Callable[..., Any]) -> Any:
    """Send the script's calls of one method of `MlflowClient`, for one run, to `handle(stock, arguments)`.

    `stock` is a `functools.partial` of the method and its client. `arguments` has the others by their names.
    """
    signature = inspect.signature(getattr(mlflow.MlflowClient, name))
    pid = os.getpid()

    def wrapper(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(signature.bind(*args, **kwargs).arguments)
        # Our own threads must reach the server, and a forked child has no thread that would send its rows.
        is_from_the_script = os.getpid() == pid and threading.current_thread().name != "preempt-tracker"
        if is_from_the_script and arguments["run_id"] == run_id:
            client = arguments.pop("self")
            return handle(functools.partial(stock, client), arguments)
        return stock(*args, **kwargs)

    return wrapped(mlflow.MlflowClient, name, wrapper)


def _is_asynchronous(arguments: dict[str, Any]) -> bool:
    """Whether the caller expects a `RunOperations` at once, and does not want to wait for the server."""
    if arguments.get("synchronous") is None:
        return bool(MLFLOW_ENABLE_ASYNC_LOGGING.get())
    return not arguments["synchronous"]


def _start_silent_run(stock: Callable[..., Any]) -> Any:
    """Start the run of a rank other than 0, which ignores all calls until it is ended."""
    run_id = uuid.uuid4().hex
    patches = contextlib.ExitStack()

    def ignore(_stock: Any, arguments: dict[str, Any]) -> Any:
        return RunOperations([]) if _is_asynchronous(arguments) else None

    os.environ.pop("MLFLOW_RUN_ID", None)  # MLflow would continue that run, which is rank 0's.
    for name in (*_LOGGING_METHODS, *_UPLOAD_METHODS):
        patches.enter_context(_wrap_client(run_id, name, ignore))
    # These read the run from the server before they log a table, an image or a model.
    for name in ("log_table", "log_image"):
        patches.enter_context(_wrap_client(run_id, name, nothing))
    patches.enter_context(replaced(mlflow.models.Model, "log", nothing))
    patches.enter_context(_wrap_client(run_id, "get_run", lambda *_: _empty_run(run_id)))
    patches.enter_context(_wrap_client(run_id, "set_terminated", lambda *_: patches.close()))
    return _start_without_server(stock, run_id)


class _MlflowRun(Observer):
    """Looks after rank 0's run during one attempt."""

    def __init__(self, guard: Guard, client: Any, run_id: str, create: Callable[[], str] | None) -> None:
        self._attempt = attempt_of(guard)
        self._id = run_id
        """The id that the script knows. If it is a temporary one, the sender comes to know the real one."""
        self._create = create
        self._folder = self._attempt.dir
        real_id = None if create else run_id
        self._rows = RowFile(self._attempt, "mlflow", real_id)
        self._sender = MlflowSender(client, real_id, self._create_run, self._rows.unsent)
        self._sender.put([{"status": "RUNNING"}])
        self._latest_answer = mlflow.active_run() or _empty_run(run_id)
        """What `get_run` returns if the server does not answer in time."""
        self._asked_status: str | None = None
        """The status with which the script has ended the run, if it has."""
        self._outcome: Outcome | None = None
        """How the attempt has ended. It is None while the guard is open."""

        handlers: dict[str, Any] = {"get_run": self._get_run, "set_terminated": self._set_terminated}
        handlers.update(dict.fromkeys(_UPLOAD_METHODS, self._upload))
        handlers.update(dict.fromkeys(_LOGGING_METHODS, self._log))
        self._patches = contextlib.ExitStack()
        for name, handle in handlers.items():
            self._patches.enter_context(_wrap_client(run_id, name, handle))
        self._patches.enter_context(wrapped(mlflow, "flush_async_logging", self._flush_async_logging))
        self._attempt.observe(self)

    def close(self) -> None:
        """Stop looking after the run. The script's calls then go straight to the server."""
        self._patches.close()
        self._sender.close()
        del _followed[self._id]

    def _create_run(self) -> str:
        """Make the run on the server, and return its real id. The sender calls this until it works."""
        assert self._create is not None
        run_id = self._create()
        store_id(self._folder, "mlflow", run_id)
        return run_id

    # The script's calls.

    def _log(self, stock: Any, arguments: dict[str, Any]) -> Any:
        """Stand in for each of `_LOGGING_METHODS`, and return what that method would."""
        method = stock.func.__name__
        rows = self._rows_of(method, arguments)
        self._rows.write(rows)
        self._sender.put(rows)
        if _is_asynchronous(arguments):
            # `RunOperations.wait` calls `result` on each item, as it would on a future.
            return RunOperations([types.SimpleNamespace(result=self._flush)])
        self._sender.wait_briefly()
        return arguments["value"] if method == "log_param" else None

    def _rows_of(self, method: str, arguments: dict[str, Any]) -> list[Row]:
        """Return the rows for one call, without the metrics that an earlier attempt has logged."""
        # The arguments of the other methods have the same names as the attributes of an item in a batch.
        if method == "log_metric":
            batch: dict[str, Any] = {"metrics": [types.SimpleNamespace(**arguments)]}
        elif method == "log_param":
            batch = {"params": [types.SimpleNamespace(**arguments)]}
        elif method == "set_tag":
            batch = {"tags": [types.SimpleNamespace(**arguments)]}
        else:
            batch = arguments
        rows: list[Row] = [{"param": each.key, "value": str(each.value)} for each in batch.get("params", ())]
        rows += [{"tag": each.key, "value": str(each.value)} for each in batch.get("tags", ())]
        for metric in batch.get("metrics", ()):
            row = self._row_of_metric(metric)
            if row is not None:
                rows.append(row)
        return rows

    def _row_of_metric(self, metric: Any) -> Row | None:
        step = int(getattr(metric, "step", None) or 0)  # MLflow gives step 0 to a call that has none.
        row = self._rows.new_row({metric.key: float(metric.value)}, [metric.key], step, chose=step != 0)
        if row is None:
            return None
        row["timestamp"] = int(getattr(metric, "timestamp", None) or time.time() * 1000)
        row["links"] = {name: getattr(metric, name) for name in _LINKS if getattr(metric, name, None)}
        return row

    def _upload(self, stock: Any, arguments: dict[str, Any]) -> Any:
        """Stand in for each of `_UPLOAD_METHODS`. They go straight to the server, with the run's real id."""
        if self._sender.run_id is None:
            log.warning("MLflow has not been reached yet, so a call of %s is dropped", stock.func.__name__)
            return None
        return stock(**arguments | {"run_id": self._sender.run_id})

    def _get_run(self, stock: Any, _arguments: dict[str, Any]) -> Any:
        """Stand in for `get_run`, and return the server's last answer if it gives no new one in time.

        Lightning calls this on the way to a requeue, so it must not block.
        """
        server_keeps_up = self._sender.wait_briefly()
        if server_keeps_up:
            with contextlib.suppress(concurrent.futures.TimeoutError, mlflow.MlflowException):
                answer = call_on_a_thread(lambda: stock(self._sender.run_id))
                self._latest_answer = answer.result(waits.tracker_s)
        run = self._latest_answer
        if run.info.run_id != self._id:
            return _empty_run(self._id)  # The script knows the run only by its temporary id.
        return run

    def _flush_async_logging(self, stock: Callable[[], None]) -> None:
        self._flush()
        stock()

    def _set_terminated(self, _stock: Any, arguments: dict[str, Any]) -> None:
        """Stand in for `set_terminated`. The script's status counts only if the training has finished."""
        self._asked_status = arguments.get("status") or "FINISHED"
        if self._outcome is None:
            return  # The guard is still open, and `on_exit` will set the status.
        if self._outcome.code == 0:
            self._end_with(self._asked_status)
        self._close_unless_needed()

    # The end of the attempt.

    def on_exit(self, outcome: Outcome, *, forced: bool) -> None:
        if _followed.get(self._id) is not self:
            return
        self._outcome = outcome
        status_by_exit_code = {0: self._asked_status, AGAIN: "SCHEDULED", FAILED: "FAILED"}
        self._end_with(status_by_exit_code.get(outcome.code, "KILLED"))
        self._close_unless_needed()

    def _end_with(self, status: str | None) -> None:
        """Send the remaining rows, and then `status`. With None, the run stays RUNNING."""
        assert self._outcome is not None
        if status is not None:
            self._sender.put([{"status": status}])
        if self._flush():
            self._rows.write_note(0)
            return
        self._rows.write_note(None)
        log.warning(
            "MLflow does not have all that was logged. The rest is kept in %s, and is sent when the "
            "training is started again with that folder.",
            self._folder,
        )

    def _flush(self) -> bool:
        """Wait until all rows are sent, and return whether they are.

        This gives up once the server has taken nothing for a minute, or soon after the job is told to stop.
        """
        while True:
            rows_done_before = self._sender.rows_done
            if wait_for_tracker(self._attempt, self._sender.is_idle, 12 * waits.tracker_s):
                return True
            if self._attempt.has_notice or self._sender.rows_done == rows_done_before:
                return False

    def _close_unless_needed(self) -> None:
        """Remove our patches, unless calls that come after the guard still need them."""
        assert self._outcome is not None
        has_temporary_id = self._create is not None  # Only we can translate it.
        # MLflow ends an active run as Python exits, and would call it FINISHED even after a stop or a crash.
        active = mlflow.active_run()
        is_active = active is not None and active.info.run_id == self._id
        would_be_misreported = is_active and self._outcome.code != 0
        if not has_temporary_id and not would_be_misreported:
            self.close()
