"""One Weights & Biases run over all attempts of a job."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

import wandb

from preempt._log import log
from preempt._outcome import AGAIN, Outcome
from preempt._patches import original_of, wrapped
from preempt._rank import likely_rank
from preempt._waits import waits
from preempt.guard import Guard, attempt_of
from preempt.integrations._trackers import TrackerRun, stored_id
from preempt.integrations._wandb_history import RowLog, last_step_offline

__all__ = ["init"]

_followed: dict[str, _WandbRun] = {}


def init(guard: Guard, /, **options: Any) -> Any:
    """`wandb.init(**options)`, for the one run that all attempts log to. Other ranks get a disabled one.

    Call it after `guard.resume()`. Each step is logged once, also after a kill, and a stop marks the run as
    preempted. If W&B cannot be reached, this attempt logs offline.
    """
    return start(guard, wandb.init, **options)


def start(guard: Guard, stock: Callable[..., Any], /, **options: Any) -> Any:
    attempt = attempt_of(guard)
    if likely_rank():
        return stock(**{**options, "mode": "disabled"})
    if not (options.get("id") or os.environ.get("WANDB_RUN_ID")):
        options["id"] = stored_id(attempt.dir, "wandb") or attempt.run.run_id
    if not {"resume_from", "fork_from"} & options.keys():
        options["resume"] = options.get("resume") or "allow"
    try:
        run = stock(**options)
    except wandb.errors.CommError as error:
        log.warning("W&B cannot be reached, so this attempt logs offline, for `wandb sync`: %s", error)
        run = stock(**{**options, "mode": "offline"})
    follow(guard, run)
    return run


def follow(guard: Guard, run: Any) -> None:
    """Look after a run that has been started."""
    if run.disabled or (run.id in _followed and _followed[run.id].attempt is attempt_of(guard)):
        return
    for name, wrapper in (("log", _log), ("finish", _finish), ("__exit__", _exit)):
        if not hasattr(getattr(type(run), name), "preempt_wrapping"):
            wrapped(type(run), name, wrapper)
    if wandb.run is run:
        vars(wandb)["log"] = vars(wandb)["run"].log  # It was bound to the stock method.
    _followed[run.id] = _WandbRun(guard, run)


class _WandbRun(TrackerRun):
    def __init__(self, guard: Guard, run: Any) -> None:
        super().__init__(attempt_of(guard), "wandb", run.id)
        self.run, self._is_marked = run, False
        self._journal: RowLog | None = None
        self._next_step = 0

    def log(self, send: Callable[..., None], data: Any, step: int | None, commit: bool | None) -> None:
        settings = self.run.settings
        has_no_steps = settings.sync_tensorboard or settings.mode == "shared"
        if has_no_steps or self.attempt.tracked is None or not isinstance(data, Mapping):
            return send(data, step, commit)
        journal, chose = self._journal or self._rewind(send), step is not None
        step = self._next_step if step is None else step
        if journal.add(data, self.attempt.steps, step, chose=chose):
            commit = not chose if commit is None else commit
            send(data, step, commit)
            self._next_step = max(self._next_step, step + commit)
        return None

    def _rewind(self, send: Callable[..., None]) -> RowLog:
        journal = self._journal = RowLog(self.attempt.dir, is_new=not self.continues)
        last = max(last_step_offline(self.run) if self.run.offline else -1, self.run.step - 1)
        self._next_step = last + 1
        for row in journal.rewind(self.attempt.first_step, last):
            send(row["numbers"], row["step"], False)
            self._next_step = row["step"] + 1
        return journal

    def on_stop(self) -> bool:
        self._mark()
        return True

    def on_exit(self, outcome: Outcome, *, forced: bool) -> None:
        super().on_exit(outcome, forced=forced)
        if outcome.is_a_stop:
            self.run.finish()
        elif self._journal is None and self.continues and self.attempt.tracked is not None:
            with contextlib.suppress(Exception):  # It has logged nothing, and the run may yet lack rows.
                self._rewind(functools.partial(original_of(type(self.run).log), self.run))

    def _mark(self) -> None:
        # A sweep would give a run with this mark to another agent, and Slurm starts it again as well.
        if not self._is_marked and not self.run.sweep_id:
            self._is_marked = True
            self.call(self.run.mark_preempting, 0)

    def finish(self, stock: Callable[..., None]) -> None:
        self._mark()
        self.call(lambda: stock(self.run, AGAIN), waits.tracker_s, in_any_case=True)
        del _followed[self.run.id]


def _of(run: Any) -> _WandbRun | None:
    found = _followed.get(run.id)
    return found if found is not None and found.run is run else None


def _log(stock: Any, run: Any, /, data: Any, step: int | None = None, commit: bool | None = None) -> None:
    send = functools.partial(stock, run)
    if followed := _of(run):
        followed.log(send, data, step, commit)
    else:
        send(data, step, commit)


def _finish(stock: Any, run: Any, /, *args: Any, **kwargs: Any) -> None:
    if (followed := _of(run)) and followed.is_interrupted:
        return followed.finish(stock)
    stock(run, *args, **kwargs)
    return None


def _exit(stock: Any, run: Any, /, *error: Any) -> Any:
    return run.finish() if (followed := _of(run)) and followed.is_interrupted else stock(run, *error)
