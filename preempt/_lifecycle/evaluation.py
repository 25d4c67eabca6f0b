"""Stopping work that has no state to save, such as a trainer's `test`, which then runs again from its start.

It has no guard, since its ranks may have unequal numbers of batches, and since it must run in every start of
the job. A rank that hears of a stop leaves a key in the group's store, for the others to find.
"""

from __future__ import annotations

import contextlib
import functools
import json
import signal
import time
from types import TracebackType

from preempt._lifecycle import cover
from preempt._lifecycle.backstop import context_outside_guard
from preempt._lifecycle.finalize import finalize, query_and_decide
from preempt._outcome import Outcome
from preempt._run import run_dir
from preempt._run.channel import Channel
from preempt._run.files import once
from preempt._run.job import current_job
from preempt._scheduler import JobState
from preempt._waits import waits
from preempt.config import Config, signal_number
from preempt.errors import Preempted
from preempt.notice import Cause, Notice, merge
from preempt.signals import _stops
from preempt.signals._registry import registry
from preempt.sync import group, store

_LOOK_S = 0.2


class Evaluation(contextlib.ExitStack):
    """For the main thread. Call `check` before each batch."""

    def __init__(self, config: Config, what: str) -> None:
        super().__init__()
        self._config, self._what, self._channel = config, what, Channel.inherited()
        self._meanings = _stops.meanings(config.signal)
        self._key = f"preempt/evaluation/{run_dir.this_start(current_job()).number}"
        self._looked_at, self._heard = 0.0, False

    def __enter__(self) -> Evaluation:
        for signum in {signal_number(self._config.signal), signal.SIGTERM}:
            self.enter_context(registry.subscribe(signum, self._on_signal, urgent=True))
        if self._channel is not None:
            self._channel.arrive()
            self.callback(self._channel.leave)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            # The others have stopped, and left this rank alone in the collective that sums up its metrics.
            if group.is_broken_collective(error) and (notice := self._notice()):
                raise self._stop(notice) from None
            if error is None and (notice := self._notice_of_another()):  # That rank's part is not complete.
                raise self._stop(notice)
        finally:
            super().__exit__(kind, error, traceback)

    def _on_signal(self, signum: int) -> None:
        if not registry.is_claimed(signum):
            _stops.defer(signum)
            self._heard = True

    def check(self) -> None:
        registry.flush()
        if self._heard or time.monotonic() - self._looked_at > _LOOK_S:
            self._looked_at = time.monotonic()
            if (notice := self._notice()) and (notice.cause is not Cause.WARNING or self._would_come_back):
                raise self._stop(notice)

    @functools.cached_property
    def _would_come_back(self) -> bool:
        """If not, a warning is no reason to give up work that may yet end in time."""
        job, config = current_job(), self._config
        if job is None or config.chain:
            return True

        def ask() -> dict[str, bool]:
            info = job.query()
            is_in_reach = info.state is not JobState.UNKNOWN or info.silent or self._channel is not None
            return {"yes": is_in_reach and not info.refusal}

        return config.requeue and once(run_dir.requeue_marker(job, f"evaluation-{job.step}"), ask)["yes"]

    def _notice(self) -> Notice | None:
        signals = [*_stops.deferred().items(), *(self._channel.receive() if self._channel else ())]
        stops = [(signum, cause, at) for signum, at in signals if (cause := self._meanings.get(signum))]
        return merge(_stops.notice_for(*each) for each in stops) or self._notice_of_another()

    def _notice_of_another(self) -> Notice | None:
        with contextlib.suppress(RuntimeError):  # Rank 0 has gone with the store.
            if (shared := self._store()) and shared.check([self._key]):
                return Notice.from_json(json.loads(shared.get(self._key)))
        return None

    def _store(self) -> store.Store | None:
        return store.of_group() if group.rank_and_size()[1] > 1 else None

    def _stop(self, notice: Notice) -> Preempted:
        job, config, until = current_job(), self._config, time.monotonic() + waits.gate_s
        with contextlib.suppress(RuntimeError):
            if shared := self._store():
                shared.set(self._key, json.dumps(notice.to_json()))
                count = shared.add(f"{self._key}/count", 1)
                while (
                    not group.likely_rank() and count < group.rank_and_size()[1] and time.monotonic() < until
                ):
                    time.sleep(0.01)
                    count = shared.add(f"{self._key}/count", 0)

        def decide() -> Outcome:
            context = context_outside_guard(job, config, notice, None, stalled=True)
            return query_and_decide(job, context, detail=f"{self._what} was cut short")

        _stops.absorb_sigterm()
        marker = run_dir.requeue_marker(job, f"covers-{job.step}") if job else None
        outcome = finalize(job, marker, decide, supervised=bool(self._channel), config=config)
        if self._channel is not None:
            self._channel.report(outcome)
        cover.take_over(outcome)
        assert notice.cause is not None
        return Preempted(outcome.code, 0, None, notice.cause)
