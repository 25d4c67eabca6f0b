"""One MLflow run over all attempts of a job.

MLflow's calls block, and raise when its server is down. For that run, they go through a thread instead, and
training waits for each only briefly.
"""

from __future__ import annotations

import collections
import contextlib
import inspect
import os
from collections.abc import Callable
from typing import Any

import mlflow
from mlflow.utils.async_logging.run_operations import RunOperations

from preempt import _threads
from preempt._log import log
from preempt._outcome import AGAIN, FAILED, Outcome
from preempt._patches import nothing, wrapped
from preempt._rank import likely_rank
from preempt._waits import waits
from preempt.guard import Guard, attempt_of
from preempt.integrations._trackers import TrackerRun, stored_id

__all__ = ["start_run"]

_CALLS = ("log_metric", "log_batch", "log_param", "set_tag", "set_terminated", "get_run")
_LOGGING = ("log_metric", "log_metrics", "log_param", "log_params", "set_tag", "set_tags", "log_artifact")
_followed: dict[str, _MlflowRun] = {}


def start_run(guard: Guard, /, **options: Any) -> Any:
    """`mlflow.start_run(**options)`, for the one run that all attempts log to.

    Call it after `guard.resume()`. Each step is logged once, also after a kill, and a stop leaves the run
    SCHEDULED. On other ranks than 0, or if MLflow cannot be reached, `mlflow.log_metric` and its like do
    nothing, and the result is an empty context manager.
    """
    return start(guard, mlflow.start_run, **options)


def start(guard: Guard, stock: Callable[..., Any], /, **options: Any) -> Any:
    client = mlflow.MlflowClient()
    if likely_rank() or (earlier := earlier_run(guard, client)) is None:
        for name in _LOGGING:
            setattr(mlflow, name, nothing)
        return contextlib.nullcontext()
    if earlier and not (options.get("run_id") or os.environ.get("MLFLOW_RUN_ID")):
        options["run_id"] = earlier
    active = stock(**options)
    follow(guard, client, active.info.run_id)
    return active


def earlier_run(guard: Guard, client: Any) -> str | None:
    """The id to go on with, "" if there is none, or None if the server does not answer."""
    run_id, answers = stored_id(attempt_of(guard).dir, "mlflow"), list[str | Exception]()

    def ask() -> None:
        try:
            client.search_experiments(max_results=1)
        except Exception as error:
            return answers.append(error)
        try:
            answers.append(
                run_id if run_id and client.get_run(run_id).info.lifecycle_stage == "active" else ""
            )
        except Exception as error:
            answers.append("" if getattr(error, "error_code", "") == "RESOURCE_DOES_NOT_EXIST" else error)
        return None

    _threads.start("tracker", ask).join(3 * waits.tracker_s)
    if answers and isinstance(answers[0], str):
        return answers[0]
    log.warning(
        "MLflow cannot be reached, so this attempt logs nothing there: %s", *answers[:1] or ["no answer"]
    )
    return None


def follow(guard: Guard, client: Any, run_id: str) -> None:
    """Look after a run that has been started."""
    if run_id not in _followed or _followed[run_id].attempt is not attempt_of(guard):
        for name in _CALLS:
            if not _followed:
                wrapped(mlflow.MlflowClient, name, _call)
        _followed[run_id] = _MlflowRun(guard, client, run_id)


def _call(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    bound = inspect.signature(stock).bind(*args, **kwargs)
    followed = _followed.get(bound.arguments["run_id"])
    return stock(*args, **kwargs) if followed is None else followed.intercept(stock, dict(bound.arguments))


class _MlflowRun(TrackerRun):
    def __init__(self, guard: Guard, client: Any, run_id: str) -> None:
        super().__init__(attempt_of(guard), "mlflow", run_id)
        self._client, self._id = client, run_id
        self._known = client.get_run(run_id)
        """As it was at the start of this attempt."""
        self._earlier: dict[str, collections.Counter[int]] = {}
        """By metric, the steps that earlier attempts have logged."""
        if self._known.info.status != "RUNNING":
            self.call(lambda: client.update_run(run_id, "RUNNING"), waits.tracker_s)

    def intercept(self, stock: Any, arguments: dict[str, Any]) -> Any:
        if self.is_calling:  # One of MLflow's calls is made of another.
            return stock(**arguments)
        name, is_async = stock.__name__, arguments.get("synchronous") is False
        if "synchronous" in inspect.signature(stock).parameters:
            arguments["synchronous"] = True
        if name == "set_terminated":
            if not self.is_interrupted:
                self.call(lambda: stock(**arguments), 6 * waits.tracker_s, in_any_case=True)
            return None
        if name == "get_run":
            return self.call(lambda: stock(**arguments), 1.0) or self._known
        result = self.call(lambda: self._send(stock, arguments), 1.0)
        return RunOperations([]) if is_async else result

    def _send(self, stock: Any, arguments: dict[str, Any]) -> Any:
        if stock.__name__ == "log_metric" and not self._is_new(arguments["key"], arguments.get("step") or 0):
            return None
        if "metrics" in arguments:
            arguments["metrics"] = [
                each for each in arguments["metrics"] if self._is_new(each.key, each.step)
            ]
        # MLflow refuses the whole call if one has changed, as a folder with the time in its name does.
        params = self._known.data.params if self.continues else {}
        if "params" in arguments:
            arguments["params"] = [each for each in arguments["params"] if each.key not in params]
        return None if stock.__name__ == "log_param" and arguments["key"] in params else stock(**arguments)

    def _is_new(self, key: str, step: int) -> bool:
        if not self.continues or (not step and self.attempt.first_step):  # Step 0 is also "no step".
            return True
        if key not in self._earlier:
            history = (
                self._client.get_metric_history(self._id, key) if key in self._known.data.metrics else ()
            )
            self._earlier[key] = collections.Counter(each.step for each in history)
        self._earlier[key][step] -= 1
        return self._earlier[key][step] < 0

    def on_exit(self, outcome: Outcome, *, forced: bool) -> None:
        super().on_exit(outcome, forced=forced)
        if outcome.code:
            status = {AGAIN: "SCHEDULED", FAILED: "FAILED"}.get(outcome.code, "KILLED")
            self.call(lambda: self._client.update_run(self._id, status), waits.tracker_s, in_any_case=True)
