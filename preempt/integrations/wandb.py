"""Keeps one Weights & Biases run over all attempts of a job, with each step logged once.

wandb hands each row to a service process. The service uploads the row or, offline, writes it to a file. A
kill loses the rows that the service still holds. So we wrap the run's `log`, and also keep the rows in a file
of our own (see `_tracker_rows.py`). A resumed job sends again what is missing, and leaves out the calls that
it repeats.

We also wrap the run's `finish`. A stop unwinds the script as an error does, and only the guard can tell
whether the run has failed or will go on.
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
"""The runs that we look after in this process, by their W&B id."""


def init(guard: Guard, /, **options: Any) -> Any:
    """Start or continue the one W&B run to which all attempts of this training log.

    Call this in place of `wandb.init`, on every rank, after `guard.resume()`. Then log as you always do. Each
    step is logged once, even if the job repeats it after a kill, and a stop marks the run as preempting. If
    W&B cannot be reached, this attempt logs offline.

    Args:
        guard: The open guard of the training.
        **options: The arguments of `wandb.init`. By default, `id` is the id that the earlier attempts had,
            or else `guard.run_id`, and `resume` is "allow".

    Returns:
        The run that `wandb.init` returns. Ranks other than 0 get a disabled run, which ignores all calls.

    Raises:
        Exception: Whatever `wandb.init` raises, except for its error that the server cannot be reached.

    Example:
        Log the loss of each step::

            guard.resume(model=model, optimizer=optimizer)
            run = preempt.integrations.wandb.init(guard, project="gpt")
            for batch in guard.batches(loader):
                run.log({"loss": train_step(batch)})
                guard.step()
    """
    return start(guard, wandb.init, **options)


def start(guard: Guard, stock: Callable[..., Any], /, **options: Any) -> Any:
    """Do the work of `init`. `stock` is the real `wandb.init`, which an adapter may have replaced."""
    if likely_rank() != 0:
        return stock(**options | {"mode": "disabled"})
    user_has_set_the_id = options.get("id") or os.environ.get("WANDB_RUN_ID")
    if not user_has_set_the_id:
        options["id"] = stored_id(guard.dir, "wandb") or guard.run_id
    # wandb refuses `resume` together with either of these.
    if "resume_from" not in options and "fork_from" not in options:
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
    if run.disabled:
        return
    if earlier is not None:
        if earlier.follows(guard):
            return
        earlier.close()  # The script goes on with this run under a new guard.
    _followed[run.id] = _WandbRun(guard, run)


class _WandbRun(Observer):
    """Looks after rank 0's run during one attempt."""

    def __init__(self, guard: Guard, run: Any) -> None:
        self._attempt = attempt_of(guard)
        self._run = run
        self._pid = os.getpid()
        self._stock_log = run.log
        self._stock_finish = run.finish
        self._rows = RowFile(self._attempt, "wandb", run.id)
        self._log_lock = threading.RLock()

        self._next_step = 0
        """The step that the next call gets, unless the script gives it one."""
        self._wandb_knows_next_step = False
        """Whether we have told wandb of `_next_step`.

        From then on we let wandb count the steps, because it also counts the rows of other processes.
        """
        self._last_sent_step: int | None = None
        self._closed_step: int | None = None
        """The step that was under way when an attempt or wandb's service ended. It takes no more values."""
        self._lost_rows = 0
        """How many rows were logged after the death of wandb's service."""

        self._asked_exit_code: int | None = None
        """The exit code of the script's own call of `finish`, if we have put that call off."""
        self._has_crashed = False
        self._is_closed = False

        self._patches = contextlib.ExitStack()
        self._patches.enter_context(wrapped(run, "finish", self._on_finish))
        self._patches.enter_context(wrapped(type(run), "__exit__", self._on_end_of_block))
        wandb_sets_the_steps = run.settings.sync_tensorboard or run.settings.mode == "shared"
        if not wandb_sets_the_steps:
            self._send_missing_rows()
            self._patches.enter_context(wrapped(run, "log", self._log))
            if wandb.run is run:  # `wandb.log` was bound to the unwrapped method when the run started.
                self._patches.enter_context(wrapped(wandb, "log", self._log))
        self._attempt.observe(self)

    def follows(self, guard: Guard) -> bool:
        """Whether this object belongs to `guard`."""
        return self._attempt is attempt_of(guard)

    # Logging.

    def _send_missing_rows(self) -> None:
        """Send again the rows of earlier attempts that the run lacks, and work out the next step."""
        run = self._run
        last_note = self._rows.last_note
        if run.resumed:
            self._stock_log({}, commit=False)  # Until its first row, a resumed run says that its step is 0.
        first_missing_step = run.step
        missing = [row for row in self._rows.unsent if row["step"] >= first_missing_step]
        if run.offline and not last_note.get("offline"):
            missing = []  # The attempt before was online, and only the server knows which rows it has.

        # An offline attempt notes its open file as it begins. If that is still the last note, it was killed.
        if "open_file" in last_note and last_note["open_file"] != run.settings.sync_file:
            _keep_from_sync(last_note["open_file"])
        if run.offline:
            self._rows.write_note(len(missing), offline=True, open_file=run.settings.sync_file)
        else:
            self._rows.write_note(len(missing))

        self._next_step = max(first_missing_step, self._rows.last_step + 1)
        open_step = missing[-1]["step"] if missing else self._next_step
        self._closed_step = open_step - 1
        for row in missing:
            self._send_row(row["numbers"], row["step"], commit=False)

    def _log(self, stock: Any, /, data: Any, step: Any = None, commit: bool | None = None) -> None:
        """Stand in for `run.log` and `wandb.log`."""
        is_valid = isinstance(data, Mapping) and all(isinstance(key, str) for key in data)
        # Let wandb raise its own error for bad data. A forked child must not use our file or our count.
        if not is_valid or os.getpid() != self._pid:
            stock(data, step, commit)
            return
        with self._log_lock:
            self._log_once(data, step, commit)

    def _log_once(self, data: Any, step: Any, commit: bool | None) -> None:
        """Send a row and write it to our file, unless an earlier attempt has made the same call."""
        script_chose_step = step is not None
        step = int(step) if script_chose_step else self._next_step
        row = self._rows.new_row(_plain_values(data), sorted(data), step, chose=script_chose_step)
        if row is None:
            return
        if commit is None:
            commit = not script_chose_step  # This is wandb's own default.
        let_wandb_count = self._wandb_knows_next_step and not script_chose_step
        self._send_row(data, self._open_step(step), commit=commit, let_wandb_count=let_wandb_count)
        if not script_chose_step:
            self._wandb_knows_next_step = True
        # Ask again, because the service may have died in that call, which closes the step.
        step = self._open_step(step)
        row["step"] = step
        self._rows.write([row])
        self._next_step = max(self._next_step, step + 1 if commit else step)

    def _open_step(self, step: int) -> int:
        """Return `step`, or the next one if `step` is closed, since W&B would then drop the row.

        That happens if a stop has come between two calls for the same step.
        """
        return step + 1 if step == self._closed_step else step

    def _send_row(self, data: Any, step: int, *, commit: bool, let_wandb_count: bool = False) -> None:
        self._stock_log(data, None if let_wandb_count else step, commit)
        if not self._attempt.has_lost_wandb:
            self._last_sent_step = step
            return
        self._lost_rows += 1
        if self._last_sent_step is not None:
            self._closed_step = self._last_sent_step

    # The script ends the run.

    def _on_end_of_block(self, stock: Any, run: Any, /, *error: Any) -> Any:
        """Stand in for `Run.__exit__`, which would take the exception of a stop for a crash."""
        if run is self._run:
            return run.finish()
        return stock(run, *error)

    def _on_finish(self, _stock: Any, /, exit_code: int | None = None, **_options: Any) -> None:
        """Stand in for `run.finish`."""
        is_handling_an_error = sys.exc_info()[1] is not None
        if self._has_crashed:
            self._finish(exit_code or FAILED)
        elif is_handling_an_error or self._attempt.has_stopped:
            # Only the guard can tell how the job ends, so we leave the call to `on_exit`.
            self._asked_exit_code = exit_code or 0
        else:
            self._finish(exit_code or 0)

    # The guard ends the attempt.

    def before_requeue(self) -> None:
        """Finish the run now. Slurm answers a requeue with SIGTERM, which would end wandb's service first."""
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
            self.close()  # Training has finished, and the script may still log its results.
        else:
            # The script may handle its error, and go on with this run under another guard. So the run counts
            # as failed only if it is still ours when Python exits.
            self._has_crashed = True
            atexit.register(self._finish_at_exit)
            self._patches.callback(atexit.unregister, self._finish_at_exit)

    def _finish_at_exit(self) -> None:
        with contextlib.suppress(Exception):  # The crash may have been the death of wandb's service.
            self._stock_finish(FAILED)
            self.close()

    def _finish(self, exit_code: int, *, is_a_stop: bool = False) -> None:
        """Finish the run on a thread, since wandb would wait for ever for a server that is down."""

        def finish() -> None:
            # A sweep would give a run with this mark to another agent, although Slurm starts it again too.
            if is_a_stop and not self._run.sweep_id:
                self._run.mark_preempting()
            self._stock_finish(exit_code)

        finishing = call_on_a_thread(finish)
        patience_s = waits.upload_s if exit_code == 0 else waits.tracker_s
        is_in_time = wait_for_tracker(self._attempt, finishing.done, patience_s)
        self.close(has_all_rows=is_in_time and finishing.exception() is None)
        if is_a_stop and not is_in_time:
            call_on_a_thread(wandb.teardown)  # Otherwise wandb's exit hook would go on with that wait.

    def close(self, *, has_all_rows: bool = True) -> None:
        """Stop looking after the run, and note for the next attempt which rows it may lack."""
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
    """Return the values that can be sent again from a file: numbers, texts, and dicts of those."""
    plain: Row = {}
    for key, value in data.items():
        holds_one_number = hasattr(value, "item") and getattr(value, "shape", None) in ((), (1,))
        if holds_one_number:  # It is a tensor or an array.
            value = value.item()
        if isinstance(value, Mapping):
            plain[str(key)] = _plain_values(value)
        elif isinstance(value, int | float | str):
            plain[str(key)] = value
    return plain
