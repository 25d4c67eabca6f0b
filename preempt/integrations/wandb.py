"""One Weights & Biases run over all attempts of a job.

wandb hands each row to a service process, which uploads it or, offline, writes it to a file. A kill loses
the rows that the service still holds. So we wrap the run's `log`, and keep the rows in a file of our own
(`RowFile`). A resumed job sends again what is missing, and leaves out the calls that it repeats.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any

import wandb

from preempt._base.log import log
from preempt._base.outcome import AGAIN, FAILED, Outcome
from preempt._base.patches import wrapped
from preempt._base.this_rank import likely_rank
from preempt._base.waits import waits
from preempt._training.observers import Observer
from preempt.guard import Guard, attempt_of
from preempt.integrations._tracker_rows import Row, RowFile
from preempt.integrations._trackers import call_on_a_thread, stored_id, wait_for_tracker

__all__ = ["init"]

_followed: dict[str, _WandbRun] = {}


def init(guard: Guard, /, **options: Any) -> Any:
    """`wandb.init(**options)`, for the one run that all attempts log to. Other ranks get a disabled one.

    Call it after `guard.resume()`. Each step is logged once, also after a kill, and a stop marks the run as
    preempted. If W&B cannot be reached, this attempt logs offline.
    """
    return start(guard, wandb.init, **options)


def start(guard: Guard, stock: Callable[..., Any], /, **options: Any) -> Any:
    """Stands in for `wandb.init`, which is `stock`."""
    if likely_rank() != 0:
        return stock(**options | {"mode": "disabled"})
    if not options.get("id") and not os.environ.get("WANDB_RUN_ID"):
        options["id"] = stored_id(guard.dir, "wandb") or guard.run_id
    if not {"resume_from", "fork_from"} & options.keys():
        options["resume"] = options.get("resume") or "allow"
    try:
        run = stock(**options)
    except wandb.errors.CommError as error:
        log.warning("W&B cannot be reached, so this attempt logs offline, for `wandb sync`: %s", error)
        run = stock(**options | {"mode": "offline"})
    follow(guard, run)
    return run


def follow(guard: Guard, run: Any) -> None:
    """Look after a run that has been started, until it finishes or the guard closes."""
    earlier = _followed.get(run.id)
    if run.disabled or (earlier is not None and earlier.follows(guard)):
        return
    if earlier is not None:
        earlier.close()
    _followed[run.id] = _WandbRun(guard, run)


class _WandbRun(Observer):
    def __init__(self, guard: Guard, run: Any) -> None:
        self._attempt, self._run, self._pid = attempt_of(guard), run, os.getpid()
        self._send, self._finish_run = run.log, run.finish
        self._rows = RowFile(self._attempt, "wandb", run.id)
        self._logging = threading.RLock()
        self._next_step = 0
        self._counts_like_wandb = False
        """Whether wandb has been told of `_next_step`. It then also counts the rows of other processes."""
        self._last_sent_step: int | None = None
        self._closed_step: int | None = None
        """The step that was under way when an attempt or wandb's service ended. It takes no more values."""
        self._lost_rows = 0
        """How many rows were logged after the death of wandb's service."""
        self._asked_exit_code: int | None = None
        self._has_crashed = self._is_closed = False

        self._patches = contextlib.ExitStack()
        self._patches.enter_context(wrapped(run, "finish", self._on_finish))
        self._patches.enter_context(wrapped(type(run), "__exit__", self._on_end_of_block))
        wandb_sets_the_steps = run.settings.sync_tensorboard or run.settings.mode == "shared"
        if not wandb_sets_the_steps:
            self._catch_up()
            self._patches.enter_context(wrapped(run, "log", self._log))
            if wandb.run is run:  # `wandb.log` was bound to the method when the run started.
                self._patches.enter_context(wrapped(wandb, "log", self._log))
        self._attempt.observe(self)

    def follows(self, guard: Guard) -> bool:
        return self._attempt is attempt_of(guard)

    def _catch_up(self) -> None:
        """Send again the rows of earlier attempts that the run lacks."""
        run, note = self._run, self._rows.last_note
        if run.resumed:
            self._send({}, commit=False)  # Until its first row, a resumed run says that its step is 0.
        first_missing_step = run.step
        missing = [row for row in self._rows.unsent if row["step"] >= first_missing_step]
        if run.offline and not note.get("offline"):
            missing = []  # The attempt before was online, and only the server knows which rows it has.
        if "open_file" in note and note["open_file"] != run.settings.sync_file:
            _keep_from_sync(note["open_file"])

        facts = {"offline": True, "open_file": run.settings.sync_file} if run.offline else {}
        self._rows.write_note(len(missing), **facts)
        self._next_step = max(first_missing_step, self._rows.last_step + 1)
        open_step = missing[-1]["step"] if missing else self._next_step
        self._closed_step = open_step - 1
        for row in missing:
            self._send_row(row["numbers"], row["step"], commit=False)

    def _log(self, stock: Any, /, data: Any, step: Any = None, commit: bool | None = None) -> None:
        is_valid = isinstance(data, Mapping) and all(isinstance(key, str) for key in data)
        if not is_valid or os.getpid() != self._pid:
            stock(data, step, commit)
            return
        with self._logging:
            self._log_once(data, step, commit)

    def _log_once(self, data: Any, step: Any, commit: bool | None) -> None:
        chose = step is not None
        step = int(step) if chose else self._next_step
        row = self._rows.new_row(_plain_values(data), sorted(data), step, chose=chose)
        if row is None:
            return
        if commit is None:
            commit = not chose
        wandb_counts = self._counts_like_wandb and not chose
        self._send_row(data, self._step_for(step), commit=commit, wandb_counts=wandb_counts)
        self._counts_like_wandb |= not chose
        step = row["step"] = self._step_for(step)  # The service may have died in that call.
        self._rows.write([row])
        self._next_step = max(self._next_step, step + 1 if commit else step)

    def _step_for(self, step: int) -> int:
        """If a stop has come between two calls for one step, the second is moved, or W&B would drop it."""
        return step + 1 if step == self._closed_step else step

    def _send_row(self, data: Any, step: int, *, commit: bool, wandb_counts: bool = False) -> None:
        self._send(data, None if wandb_counts else step, commit)
        if not self._attempt.has_lost_wandb:
            self._last_sent_step = step
            return
        self._lost_rows += 1
        if self._last_sent_step is not None:
            self._closed_step = self._last_sent_step

    # The end.

    def _on_end_of_block(self, stock: Any, run: Any, /, *error: Any) -> Any:
        return run.finish() if run is self._run else stock(run, *error)

    def _on_finish(self, _stock: Any, /, exit_code: int | None = None, **_options: Any) -> None:
        is_handling_an_error = sys.exc_info()[1] is not None
        if self._has_crashed:
            self._finish(exit_code or FAILED)
        elif is_handling_an_error or self._attempt.has_stopped:
            self._asked_exit_code = exit_code or 0  # Only the guard can tell how the job ends.
        else:
            self._finish(exit_code or 0)

    def before_requeue(self) -> None:
        """Slurm answers a requeue with SIGTERM, which would end wandb's service before the run is closed."""
        if not self._is_closed:
            self._finish(AGAIN, is_a_stop=True)

    def on_exit(self, outcome: Outcome, *, forced: bool) -> None:
        if self._is_closed:
            return
        if outcome.is_a_stop:
            self._finish(AGAIN, is_a_stop=True)
        elif self._asked_exit_code is not None or forced:
            self._finish(outcome.code or self._asked_exit_code or 0)
        elif outcome.code == 0:
            self.close()
        else:  # The script may handle its error, and go on with this run under another guard.
            self._has_crashed = True
            atexit.register(self._finish_at_exit)
            self._patches.callback(atexit.unregister, self._finish_at_exit)

    def _finish_at_exit(self) -> None:
        with contextlib.suppress(Exception):  # The crash may have been the death of wandb's service.
            self._finish_run(FAILED)
            self.close()

    def _finish(self, exit_code: int, *, is_a_stop: bool = False) -> None:
        def finish() -> None:
            # A sweep would give a run with this mark to another agent, and Slurm starts it again as well.
            if is_a_stop and not self._run.sweep_id:
                self._run.mark_preempting()
            self._finish_run(exit_code)

        finished = call_on_a_thread(finish)  # It would wait for ever for a server that is down.
        patience_s = waits.upload_s if exit_code == 0 else waits.tracker_s
        is_in_time = wait_for_tracker(self._attempt, finished.done, patience_s)
        self.close(has_all_rows=is_in_time and finished.exception() is None)
        if is_a_stop and not is_in_time:
            call_on_a_thread(wandb.teardown)  # Else wandb's exit hook would go on with that wait.

    def close(self, *, has_all_rows: bool = True) -> None:
        self._is_closed = True
        self._patches.close()
        del _followed[self._run.id]
        if not self._run.offline:
            self._rows.write_note(None)  # The next attempt asks the server.
        elif has_all_rows:
            self._rows.write_note(self._lost_rows, offline=True)


def _keep_from_sync(path: str) -> None:
    """Rename the file of an offline attempt that was killed, since all its rows are being logged again.

    wandb has no call that tells which rows the file holds, and `wandb sync` would add them a second time.
    If the kill has cut the file short, `wandb sync` even stops there, and skips all later attempts.
    """
    with contextlib.suppress(OSError):
        os.rename(path, f"{path}.killed")
        log.info("%s is left from a kill. Its rows are logged again, and it now ends in .killed", path)


def _plain_values(data: Mapping[str, Any]) -> Row:
    """The values that can be sent again from a file: numbers, texts, and dicts of those."""
    plain: Row = {}
    for key, value in data.items():
        holds_one_number = hasattr(value, "item") and getattr(value, "shape", None) in ((), (1,))
        if holds_one_number:
            value = value.item()
        if isinstance(value, Mapping):
            plain[str(key)] = _plain_values(value)
        elif isinstance(value, int | float | str):
            plain[str(key)] = value
    return plain
