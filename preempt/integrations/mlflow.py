"""One MLflow run over all attempts of a job.

MLflow's calls block, and raise when its server is down. Its functions, Lightning's logger and the Trainer's
callback all end in a few methods of `MlflowClient`, so we wrap those. What is logged to our run is written
to a file (`RowFile`), and sent by a thread (`MlflowSender`). The run's status is set when the guard closes,
because only the guard can tell a stop from a crash.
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

_LOGGING = ("log_metric", "log_batch", "log_param", "set_tag")
_UPLOADS = ("log_artifact", "log_artifacts", "log_inputs")
_LINKS = ("model_id", "dataset_name", "dataset_digest")
_followed: dict[str, _MlflowRun] = {}


def start_run(guard: Guard, /, **options: Any) -> Any:
    """`mlflow.start_run(**options)`, for the one run that all attempts log to.

    Call it after `guard.resume()`, on all ranks. Each step is logged once, also after a kill, and a stop
    leaves the run SCHEDULED. What other ranks than 0 log is ignored.
    """
    if likely_rank() != 0:
        return _start_silent_run(mlflow.start_run)
    earlier_id, is_reachable = find_run(guard, mlflow.MlflowClient())
    return start(guard, earlier_id, is_reachable, mlflow.start_run, **options)


def find_run(guard: Guard, client: Any) -> tuple[str | None, bool]:
    """The id of the run that earlier attempts have logged to, and whether the server answers."""
    run_id = stored_id(attempt_of(guard).dir, "mlflow")

    def ask() -> str | None:
        client.search_experiments(max_results=1)
        try:
            is_active = run_id is not None and client.get_run(run_id).info.lifecycle_stage == "active"
        except mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return run_id if is_active else None

    try:
        return call_on_a_thread(ask).result(3 * waits.tracker_s), True
    except Exception as error:
        log.warning("MLflow cannot be reached, so what is logged is kept for later: %r", error)
        return run_id, False


def start(
    guard: Guard, earlier_id: str | None, is_reachable: bool, stock: Callable[..., Any], /, **options: Any
) -> Any:
    """Stands in for `mlflow.start_run`, which is `stock`. The two facts come from `find_run`."""
    run_id = options.pop("run_id", None) or os.environ.pop("MLFLOW_RUN_ID", None) or earlier_id
    if is_reachable:
        active = stock(run_id=run_id, **options)
        follow(guard, mlflow.MlflowClient(), active.info.run_id)
        return active
    shown_id = run_id or uuid.uuid4().hex
    active = _start_without_server(stock, shown_id)
    create = None if run_id else lambda: stock(**options).info.run_id
    follow(guard, mlflow.MlflowClient(), shown_id, create)
    return active


def follow(guard: Guard, client: Any, run_id: str, create: Callable[[], str] | None = None) -> None:
    """Look after a run. With `create`, `run_id` is a temporary id for the run that `create` will make."""
    if run_id in _followed:
        _followed[run_id].close()
    _followed[run_id] = _MlflowRun(guard, client, run_id, create)


def _empty_run(run_id: str) -> Run:
    return Run(RunInfo(run_id, "0", "", "RUNNING", int(time.time() * 1000), None, "active"), RunData())


def _start_without_server(stock: Callable[..., Any], run_id: str) -> Any:
    """Give MLflow an active run, since `mlflow.log_metric` and its like would otherwise start one."""
    with wrapped(mlflow.MlflowClient, "create_run", lambda *_, **__: _empty_run(run_id)):
        return stock(experiment_id="0", nested=True, log_system_metrics=False)


def _wrap_client(run_id: str, name: str, handle: Callable[..., Any]) -> Any:
    """Send the script's calls of a method for one run to `handle(method, arguments)`."""
    signature, pid = inspect.signature(getattr(mlflow.MlflowClient, name)), os.getpid()

    def wrapper(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(signature.bind(*args, **kwargs).arguments)
        is_from_the_script = os.getpid() == pid and threading.current_thread().name != "preempt-tracker"
        if is_from_the_script and arguments["run_id"] == run_id:
            return handle(functools.partial(stock, arguments.pop("self")), arguments)
        return stock(*args, **kwargs)

    return wrapped(mlflow.MlflowClient, name, wrapper)


def _is_asynchronous(arguments: dict[str, Any]) -> bool:
    if arguments.get("synchronous") is None:
        return bool(MLFLOW_ENABLE_ASYNC_LOGGING.get())
    return not arguments["synchronous"]


def _start_silent_run(stock: Callable[..., Any]) -> Any:
    """For the other ranks: a run that ignores all calls until it is ended."""
    run_id, patches = uuid.uuid4().hex, contextlib.ExitStack()

    def ignore(_stock: Any, arguments: dict[str, Any]) -> Any:
        return RunOperations([]) if _is_asynchronous(arguments) else None

    os.environ.pop("MLFLOW_RUN_ID", None)
    for name in (*_LOGGING, *_UPLOADS):
        patches.enter_context(_wrap_client(run_id, name, ignore))
    # These read the run from the server before they log a table, an image or a model.
    for name in ("log_table", "log_image"):
        patches.enter_context(_wrap_client(run_id, name, lambda *_: None))
    patches.enter_context(replaced(mlflow.models.Model, "log", nothing))
    patches.enter_context(_wrap_client(run_id, "get_run", lambda *_: _empty_run(run_id)))
    patches.enter_context(_wrap_client(run_id, "set_terminated", lambda *_: patches.close()))
    return _start_without_server(stock, run_id)


class _MlflowRun(Observer):
    """Rank 0's run, during one attempt."""

    def __init__(self, guard: Guard, client: Any, run_id: str, create: Callable[[], str] | None) -> None:
        self._attempt, self._id, self._create = attempt_of(guard), run_id, create
        self._folder = self._attempt.dir
        real_id = None if create else run_id
        self._rows = RowFile(self._attempt, "mlflow", real_id)
        self._sender = MlflowSender(client, real_id, self._create_run, self._rows.unsent)
        self._sender.put([{"status": "RUNNING"}])
        self._latest_answer = mlflow.active_run() or _empty_run(run_id)
        self._asked_status: str | None = None
        self._outcome: Outcome | None = None

        handlers: dict[str, Any] = {"get_run": self._get_run, "set_terminated": self._set_terminated}
        handlers |= dict.fromkeys(_UPLOADS, self._upload) | dict.fromkeys(_LOGGING, self._log)
        self._patches = contextlib.ExitStack()
        for name, handle in handlers.items():
            self._patches.enter_context(_wrap_client(run_id, name, handle))
        self._patches.enter_context(wrapped(mlflow, "flush_async_logging", self._flush_async_logging))
        self._attempt.observe(self)

    def close(self) -> None:
        self._patches.close()
        self._sender.close()
        del _followed[self._id]

    def _create_run(self) -> str:
        assert self._create is not None
        run_id = self._create()
        store_id(self._folder, "mlflow", run_id)
        return run_id

    # The script's calls.

    def _log(self, stock: Any, arguments: dict[str, Any]) -> Any:
        rows = self._rows_of(stock.func.__name__, arguments)
        self._rows.write(rows)
        self._sender.put(rows)
        if _is_asynchronous(arguments):
            return RunOperations([types.SimpleNamespace(result=self._flush)])
        self._sender.wait_briefly()
        return arguments["value"] if stock.func.__name__ == "log_param" else None

    def _rows_of(self, method: str, arguments: dict[str, Any]) -> list[Row]:
        single = [types.SimpleNamespace(**arguments)]
        metrics = single if method == "log_metric" else arguments.get("metrics", ())
        params = single if method == "log_param" else arguments.get("params", ())
        tags = single if method == "set_tag" else arguments.get("tags", ())
        rows: list[Row] = [{"param": each.key, "value": str(each.value)} for each in params]
        rows += [{"tag": each.key, "value": str(each.value)} for each in tags]
        return rows + [row for row in map(self._row_of_metric, metrics) if row is not None]

    def _row_of_metric(self, metric: Any) -> Row | None:
        step = int(getattr(metric, "step", None) or 0)  # MLflow gives step 0 to a call that has none.
        row = self._rows.new_row({metric.key: float(metric.value)}, [metric.key], step, chose=step != 0)
        if row is not None:
            row["timestamp"] = int(getattr(metric, "timestamp", None) or time.time() * 1000)
            row["links"] = {name: getattr(metric, name) for name in _LINKS if getattr(metric, name, None)}
        return row

    def _upload(self, stock: Any, arguments: dict[str, Any]) -> Any:
        if self._sender.run_id is None:
            log.warning("MLflow has not been reached yet, so a call of %s is dropped", stock.func.__name__)
            return None
        return stock(**arguments | {"run_id": self._sender.run_id})

    def _get_run(self, stock: Any, _arguments: dict[str, Any]) -> Any:
        """Lightning calls this on the way to a requeue, so a server that lags gets its last answer used."""
        if self._sender.wait_briefly():
            with contextlib.suppress(concurrent.futures.TimeoutError, mlflow.MlflowException):
                answer = call_on_a_thread(lambda: stock(self._sender.run_id))
                self._latest_answer = answer.result(waits.tracker_s)
        run = self._latest_answer
        return run if run.info.run_id == self._id else _empty_run(self._id)

    def _flush_async_logging(self, stock: Callable[[], None]) -> None:
        self._flush()
        stock()

    def _set_terminated(self, _stock: Any, arguments: dict[str, Any]) -> None:
        self._asked_status = arguments.get("status") or "FINISHED"
        if self._outcome is None:
            return
        if self._outcome.code == 0:
            self._end_with(self._asked_status)
        self._close_unless_needed()

    # The end.

    def on_exit(self, outcome: Outcome, *, forced: bool) -> None:
        if _followed.get(self._id) is not self:
            return
        self._outcome = outcome
        statuses = {0: self._asked_status, AGAIN: "SCHEDULED", FAILED: "FAILED"}
        self._end_with(statuses.get(outcome.code, "KILLED"))
        self._close_unless_needed()

    def _end_with(self, status: str | None) -> None:
        assert self._outcome is not None
        if status is not None:
            self._sender.put([{"status": status}])
        is_complete = self._flush()
        self._rows.write_note(0 if is_complete else None)
        if not is_complete:
            log.warning(
                "MLflow does not have all that was logged. The rest is kept in %s, and is sent when the "
                "training is started again with that folder.",
                self._folder,
            )

    def _flush(self) -> bool:
        """Wait until all is sent, but not once the server has taken nothing for a minute, or at a stop."""
        while True:
            rows_done = self._sender.rows_done
            if wait_for_tracker(self._attempt, self._sender.is_idle, 12 * waits.tracker_s):
                return True
            if self._attempt.has_notice or self._sender.rows_done == rows_done:
                return False

    def _close_unless_needed(self) -> None:
        assert self._outcome is not None
        has_temporary_id = self._create is not None  # Only we can translate it.
        # MLflow ends an active run as Python exits, and would call it FINISHED even after a stop or a crash.
        active = mlflow.active_run()
        is_active = active is not None and active.info.run_id == self._id
        would_be_misreported = is_active and self._outcome.code != 0
        if not has_temporary_id and not would_be_misreported:
            self.close()
