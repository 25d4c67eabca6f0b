"""A thread that sends rows to one MLflow run, so that training never depends on the server.

Rows wait in a queue until the server has taken them. The rows that are waiting go in one request, so the
thread keeps up even with a slow server. After an error it tries again, for as long as the process lives.

MLflow fails a whole request if one row in it is bad. So if a request fails although the server is up, we
halve the batch until we have found that row. Such a row is the only kind that we ever give up.
"""

from __future__ import annotations

import collections
import itertools
import threading
import time
from collections.abc import Callable
from typing import Any

from mlflow.entities import Metric, Param, RunTag

from preempt._base import threads
from preempt._base.log import log
from preempt._base.waits import waits
from preempt.integrations._tracker_rows import Row

_MOST_ROWS_IN_A_BATCH = 1000
_TRIES_OF_ONE_ROW = 5
_REFUSALS = ("INVALID_PARAMETER_VALUE", "BAD_REQUEST")
"""The error codes with which MLflow says that it will never take a request."""


class MlflowSender:
    """The queue of rows for one run, and the thread that empties it.

    There are four kinds of rows. A metric is as in `_tracker_rows.py`, and has `keys`. A parameter has
    `param` and `value`. A tag has `tag` and `value`. A change of the run's status has `status`.
    """

    def __init__(self, client: Any, run_id: str | None, create: Callable[[], str], unsent: list[Row]) -> None:
        """Start to send `unsent`. If `run_id` is None, the thread first calls `create` until that works."""
        self._client = client
        self._create = create
        self.run_id = run_id
        self.rows_done = 0
        """How many rows have been sent or given up. It shows whether the server is making progress."""
        self._queue = collections.deque((time.monotonic(), row) for row in unsent)
        """Each row that waits, with the time at which it was queued."""
        self._changed = threading.Condition()
        self._is_closed = False
        self._batch_size = _MOST_ROWS_IN_A_BATCH
        self._failures_of_one_row = 0
        self._known_params: set[str] | None = None
        """The names of the run's parameters. It is None whenever we must ask the server what it has."""
        self._warned_of: set[str] = set()
        threads.start("tracker", self._run)

    # For the script's threads.

    def put(self, rows: list[Row]) -> None:
        with self._changed:
            self._queue.extend((time.monotonic(), row) for row in rows)
            self._changed.notify_all()

    def is_idle(self) -> bool:
        """Whether the server has taken every row."""
        return not self._queue

    def wait_briefly(self) -> bool:
        """Wait for the queue to empty, and return whether it has.

        The wait ends once the oldest row has been queued for a second. So if the server is down, only the
        first call waits, and not every step.
        """
        with self._changed:
            if self._queue:
                queued_at, _ = self._queue[0]
                deadline = queued_at + waits.tracker_s / 5
                self._changed.wait_for(self.is_idle, deadline - time.monotonic())
            return self.is_idle()

    def close(self) -> None:
        """End the thread, even if rows are still waiting."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    # On the sending thread.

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
                self._known_params = None  # The request may have arrived, although its answer has not.
                time.sleep(waits.tracker_s / 5)

    def _send_next_batch(self) -> None:
        """Send the oldest rows, and remove them from the queue. This raises if the server is down."""
        if self.run_id is None:
            self.run_id = self._create()
        if self._known_params is None:
            self._leave_out_what_the_run_has()
        with self._changed:
            rows = [row for _, row in itertools.islice(self._queue, self._batch_size)]
        try:
            self._send(rows)
        except Exception as error:
            if not self._should_give_up(rows, error):
                return
            self._warn_once("MLflow has refused something that was logged, and the job goes on", error)
        self._batch_size = min(2 * self._batch_size, _MOST_ROWS_IN_A_BATCH)
        self._failures_of_one_row = 0
        with self._changed:
            for _ in rows:
                self._queue.popleft()
            self.rows_done += len(rows)
            self._changed.notify_all()

    def _leave_out_what_the_run_has(self) -> None:
        """Ask the server which of the waiting metrics it has already, and which parameters."""
        data = self._client.get_run(self.run_id).data
        waiting_keys: set[str] = set()
        with self._changed:
            for _, row in self._queue:
                waiting_keys.update(row.get("keys", ()))
        arrived: set[str] = set()
        for key in waiting_keys & data.metrics.keys():
            history = self._client.get_metric_history(self.run_id, key)
            arrived.update(_identity(metric) for metric in history)

        def has_arrived(row: Row) -> bool:
            return "keys" in row and _identity(_as_metric(row)) in arrived

        with self._changed:
            remaining = [(queued_at, row) for queued_at, row in self._queue if not has_arrived(row)]
            self._queue = collections.deque(remaining)
        self._known_params = set(data.params)

    def _should_give_up(self, rows: list[Row], error: Exception) -> bool:
        """After a failed request, return whether `rows` is one bad row. Otherwise prepare the next try.

        This raises if the fault is the server's, and not that of a row.
        """
        was_refused = getattr(error, "error_code", None) in _REFUSALS
        if not was_refused:
            self._known_params = None  # A part of the request may have arrived.
            self._check_that_the_server_takes_writes()
        if len(rows) > 1:
            self._batch_size = len(rows) // 2
            return False
        self._failures_of_one_row += 1
        return was_refused or self._failures_of_one_row >= _TRIES_OF_ONE_ROW

    def _check_that_the_server_takes_writes(self) -> None:
        """Make a request that changes nothing: give the run the name that it has."""
        name = self._client.get_run(self.run_id).info.run_name
        self._client.log_batch(self.run_id, tags=[RunTag("mlflow.runName", name)], synchronous=True)

    def _send(self, rows: list[Row]) -> None:
        assert self._known_params is not None
        metrics: list[Metric] = []
        params: dict[str, Param] = {}
        tags: dict[str, RunTag] = {}
        status = None
        for row in rows:
            if "keys" in row:
                metrics.append(_as_metric(row))
            elif "tag" in row:
                tags[row["tag"]] = RunTag(row["tag"], row["value"])
            elif "status" in row:
                status = row["status"]
            elif row["param"] not in self._known_params:
                # A parameter keeps its first value. MLflow would refuse a second one, such as a new date.
                params.setdefault(row["param"], Param(row["param"], row["value"]))
        self._client.log_batch(self.run_id, metrics, [*params.values()], [*tags.values()], synchronous=True)
        self._known_params.update(params)
        if status in ("RUNNING", "SCHEDULED"):
            self._client.update_run(self.run_id, status)
        elif status is not None:
            self._client.set_terminated(self.run_id, status)

    def _warn_once(self, problem: str, error: Exception) -> None:
        if problem not in self._warned_of:
            self._warned_of.add(problem)
            log.warning("%s: %s", problem, error)


def _as_metric(row: Row) -> Metric:
    ((key, value),) = row["numbers"].items()  # Each of MLflow's rows has exactly one value.
    return Metric(key, value, row["timestamp"], row["step"], **row["links"])


def _identity(metric: Metric) -> str:
    """Return a text that equal metrics share. A tuple would not do, because NaN is not equal to itself."""
    return repr((metric.key, metric.step, metric.timestamp, metric.value))
