"""What the adapters for W&B and MLflow share: the id of the tracker's run, and bounded waits."""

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
    """The id that the run in `folder` has in a tracker."""
    found = _id_file(tracker).read(folder)
    return str(found["tracker_run_id"]) if found else None


def store_id(folder: Path, tracker: str, run_id: str) -> None:
    with contextlib.suppress(OSError):  # A full disk is reported by the next save.
        _id_file(tracker).write(folder, {"tracker_run_id": run_id})


def call_on_a_thread(work: Callable[[], Any]) -> Future[Any]:
    """Start a call that may never return. Python would wait for an executor's thread as it exits."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threads.start("tracker", run)
    return future


def wait_for_tracker(attempt: Attempt, is_done: Callable[[], bool], patience_s: float) -> bool:
    """Wait for a tracker, and return whether it is done. A job that is told to stop waits only briefly."""
    began = time.monotonic()
    while not is_done():
        if attempt.has_notice:
            patience_s = min(patience_s, waits.tracker_s)
        if time.monotonic() > began + patience_s:
            return False
        time.sleep(0.01)
    return True
