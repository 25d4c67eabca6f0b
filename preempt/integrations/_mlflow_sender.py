"""A thread that sends rows to one MLflow run, so that training never depends on the server.

Rows wait in a queue until the server has taken them. All that wait go in one request, so the thread keeps
up with a slow server too. After an error it tries again for as long as the process lives. MLflow fails a
whole request for one bad row, so we look for that row by halving the batch. It is the only kind of row that
we give up.
"""

from __future__ import annotations

import collections
import threading
import time
from collections.abc import Callable
from typing import Any

from mlflow.entities import Metric, Param, RunTag

from preempt._base import threads
from preempt._base.log import log
from preempt._base.waits import waits
from preempt.integrations._tracker_rows import Row

_BATCH_ROWS = 1000
_TRIES_OF_ONE_ROW = 5
_REFUSALS = ("INVALID_PARAMETER_VALUE", "BAD_REQUEST")


class MlflowSender:
    """A row is a metric (see `RowFile`), or has a `param` or a `tag` with its `value`, or has a `status`."""

    def __init__(self, client: Any, run_id: str | None, create: Callable[[], str], unsent: list[Row]) -> None:
        """If there is no `run_id` yet, the thread calls `create` until that returns one."""
        self._client, self._create = client, create
        self.run_id = run_id
        self.rows_done = 0
        self._queue = collections.deque((time.monotonic(), row) for row in unsent)
        self._changed = threading.Condition()
        self._is_closed = False
        self._batch_rows = _BATCH_ROWS
        self._failures_of_one_row = 0
        self._params: set[str] | None = None
        """The names of the run's parameters. None when we must ask the server what it has."""
        self._warned_of: set[str] = set()
        threads.start("tracker", self._run)

    def put(self, rows: list[Row]) -> None:
        with self._changed:
            self._queue.extend((time.monotonic(), row) for row in rows)
            self._changed.notify_all()

    def is_idle(self) -> bool:
        return not self._queue

    def wait_briefly(self) -> bool:
        """Wait for the queue to empty, but only until its oldest row has been there for a second."""
        with self._changed:
            if self._queue:
                queued_at, _ = self._queue[0]
                self._changed.wait_for(self.is_idle, queued_at + waits.tracker_s / 5 - time.monotonic())
            return self.is_idle()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue or self._is_closed)
                if self._is_closed:
                    return
            try:
                self._send_next_batch()
            except Exception as error:
                self._warn_once("MLflow cannot be reached, so what is logged is kept for later", error)
                self._params = None  # The request may have arrived, although its answer has not.
                time.sleep(waits.tracker_s / 5)

    def _send_next_batch(self) -> None:
        if self.run_id is None:
            self.run_id = self._create()
        if self._params is None:
            self._leave_out_what_the_run_has()
        with self._changed:
            rows = [self._queue[index][1] for index in range(min(len(self._queue), self._batch_rows))]
        try:
            self._send(rows)
        except Exception as error:
            if not self._is_a_bad_row(rows, error):
                return
            self._warn_once("MLflow has refused something that was logged, and the job goes on", error)
        self._batch_rows, self._failures_of_one_row = min(2 * self._batch_rows, _BATCH_ROWS), 0
        with self._changed:
            for _ in rows:
                self._queue.popleft()
            self.rows_done += len(rows)
            self._changed.notify_all()

    def _leave_out_what_the_run_has(self) -> None:
        data = self._client.get_run(self.run_id).data
        with self._changed:
            waiting_keys = {key for _, row in self._queue for key in row.get("keys", ())}
        arrived = {
            _identity(metric)
            for key in waiting_keys & data.metrics.keys()
            for metric in self._client.get_metric_history(self.run_id, key)
        }
        with self._changed:
            self._queue = collections.deque(
                (queued_at, row)
                for queued_at, row in self._queue
                if "keys" not in row or _identity(_metric(row)) not in arrived
            )
        self._params = set(data.params)

    def _is_a_bad_row(self, rows: list[Row], error: Exception) -> bool:
        """After a failed request. It raises if the server takes no other request of that kind either."""
        is_invalid = getattr(error, "error_code", None) in _REFUSALS
        if not is_invalid:
            self._params = None  # A part of the request may have arrived.
            name = RunTag("mlflow.runName", self._client.get_run(self.run_id).info.run_name)
            self._client.log_batch(self.run_id, tags=[name], synchronous=True)  # It changes nothing.
        if len(rows) > 1:
            self._batch_rows = len(rows) // 2
            return False
        self._failures_of_one_row += 1
        return is_invalid or self._failures_of_one_row >= _TRIES_OF_ONE_ROW

    def _send(self, rows: list[Row]) -> None:
        assert self._params is not None
        metrics, params, tags, status = [], dict[str, Param](), {}, None
        for row in rows:
            if "keys" in row:
                metrics.append(_metric(row))
            elif "tag" in row:
                tags[row["tag"]] = RunTag(row["tag"], row["value"])
            elif "status" in row:
                status = row["status"]
            elif row["param"] not in self._params:  # MLflow refuses a second value, such as a new date.
                params.setdefault(row["param"], Param(row["param"], row["value"]))
        self._client.log_batch(self.run_id, metrics, [*params.values()], [*tags.values()], synchronous=True)
        self._params.update(params)
        if status in ("RUNNING", "SCHEDULED"):
            self._client.update_run(self.run_id, status)
        elif status is not None:
            self._client.set_terminated(self.run_id, status)

    def _warn_once(self, problem: str, error: Exception) -> None:
        if problem not in self._warned_of:
            self._warned_of.add(problem)
            log.warning("%s: %s", problem, error)


def _metric(row: Row) -> Metric:
    ((key, value),) = row["numbers"].items()
    return Metric(key, value, row["timestamp"], row["step"], **row["links"])


def _identity(metric: Metric) -> str:
    """A text, because NaN is not equal to itself."""
    return repr((metric.key, metric.step, metric.timestamp, metric.value))
