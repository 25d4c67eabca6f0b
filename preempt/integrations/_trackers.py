"""What the adapters for W&B and MLflow share.

Both keep the id of the tracker's run in the run's folder, so that the next attempt logs to the same one. And
both must never wait long for a tracker that is down, because a job that is told to stop has little time left.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from preempt._base import threads
from preempt._base.own_files import OwnJson
from preempt._base.waits import waits
from preempt._training.attempt import Attempt


def _id_file(tracker: str) -> OwnJson:
    return OwnJson(f"{tracker}-run.json", ("tracker_run_id",))


def stored_id(folder: Path, tracker: str) -> str | None:
    """Return the id that the run in `folder` has in `tracker` ("wandb" or "mlflow"), if it has one."""
    data = _id_file(tracker).read(folder)
    return str(data["tracker_run_id"]) if data else None


def store_id(folder: Path, tracker: str, run_id: str) -> None:
    with contextlib.suppress(OSError):  # If the disk is full, the next save reports that.
        _id_file(tracker).write(folder, {"tracker_run_id": run_id})


def call_on_a_thread(work: Callable[[], Any]) -> Future[Any]:
    """Start a call that may never return, and return its future.

    A `ThreadPoolExecutor` would not do, since Python waits for its threads as it exits.
    """
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threads.start("tracker", run)
    return future


def wait_for_tracker(attempt: Attempt, is_done: Callable[[], bool], patience_s: float) -> bool:
    """Wait up to `patience_s` for `is_done()`, and return whether it has become true.

    Once the job is told to stop, the wait is cut to `waits.tracker_s`.
    """
    began = time.monotonic()
    while not is_done():
        if attempt.has_notice:
            patience_s = min(patience_s, waits.tracker_s)
        if time.monotonic() > began + patience_s:
            return False
        time.sleep(0.01)
    return True
