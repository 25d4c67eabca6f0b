"""`preempt.spawn`: the parent's side."""

from __future__ import annotations

import collections
import contextlib
import multiprocessing.connection
import os
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil

from preempt._base.launch_context import RunContext
from preempt._base.notice import Cause
from preempt._base.outcome import Outcome
from preempt._base.scheduler import JobState
from preempt._job.ending import listener
from preempt._job.state import channel, run_dir
from preempt._job.state.job import current_job
from preempt._job.supervisor import process_tree
from preempt._job.supervisor.forwarder import SignalForwarder
from preempt._job.supervisor.server import Hub
from preempt._training.spawn_child import ChildError, run_child
from preempt.config import Config, signal_number
from preempt.errors import Aborted, ConfigError, Preempted, PreemptError
from preempt.signals import _registry, _stops
from preempt.signals._registry import registry

_TERM_TO_KILL_S = 3.0


def spawn(fn: Callable[..., object], args: Sequence[Any] = (), nprocs: int = 1) -> None:
    """Call `fn(rank, *args)` in `nprocs` new processes, and wait for every one of them.

    This process's signals are passed on to the children's guards. If they stop, `Preempted` is raised
    here too. If one fails, the rest are ended and the first real error is raised here, with the child's
    traceback as its cause.
    """
    if not callable(fn):
        raise ConfigError(f"fn={fn!r} is not callable. Give a function that takes the rank first.")
    if not isinstance(args, tuple | list):
        raise ConfigError(f"args={args!r} is not a tuple. For one argument, write args=({args!r},).")
    if not isinstance(nprocs, int) or isinstance(nprocs, bool) or nprocs < 1:
        raise ConfigError(f"nprocs={nprocs!r} is not valid. Use a whole number, 1 or more.")
    run_ranks(fn, args, nprocs, "spawn")


def run_ranks(
    fn: Callable[..., object],
    args: Sequence[Any],
    nprocs: int,
    start_method: str,
    config: Config | None = None,
) -> None:
    """`spawn`, for adapters, which know the start method and the guards' options."""
    config, children = Config(config), _Children()
    listener.start(config)
    forwarder = SignalForwarder(config, Hub(), children.processes_below, is_command=False)
    arrived: collections.deque[int] = collections.deque()
    job = current_job()
    env = {
        channel.ENV: str(forwarder.hub.folder),
        **RunContext.current().to_env(scope=f"{run_dir.next_ordinal()}.", step=job.step if job else ""),
    }
    try:
        with _taking_signals(config, arrived.append):
            for signum, at in _stops.take_deferred().items():
                forwarder.on_signal(signum, at)
            try:
                children.start(fn, args, nprocs, start_method, env, signal_number(config.signal))
                _wait(children, forwarder, arrived)
            finally:
                children.end()
            outcome = forwarder.finalize(children.first_code, os.getpid())
            if outcome is not None and outcome.state not in (JobState.NO_SLURM, JobState.UNKNOWN):
                _stops.absorb_sigterm()
            reported = forwarder.end.reported()
            error = _error(children, outcome, reported)
    finally:
        forwarder.close()
    for signum, notice in forwarder.notices.items() if error is None and job else ():
        if notice.cause in (Cause.WARNING, Cause.TERMINATED):  # It came too late for the children.
            _stops.defer(signum, at=notice.at)
    listener.take_over(outcome or reported)
    if error is not None:
        raise error


class _Children:
    def __init__(self) -> None:
        self.processes: list[Any] = []
        self.failures: list[ChildError] = []
        self.first_bad: int | None = None
        """The rank that was first seen to end abnormally."""
        self._pipes: list[multiprocessing.connection.Connection] = []
        self._known: set[psutil.Process] = set()

    @property
    def first_code(self) -> int:
        code: int = 0 if self.first_bad is None else self.processes[self.first_bad].exitcode
        return 128 - code if code < 0 else code

    def start(
        self,
        fn: Callable[..., object],
        args: Sequence[Any],
        nprocs: int,
        method: str,
        env: dict[str, str],
        warning: int,
    ) -> None:
        import torch.multiprocessing  # Its pickling shares tensors with the children.

        context: Any = torch.multiprocessing.get_context(method)
        held_back = {signal.SIGUSR1, signal.SIGUSR2, warning} - {signal.SIGTERM, signal.SIGINT}
        # Blocked signals are inherited, and so wait out the children's imports.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, held_back)
        try:
            for rank in range(nprocs):
                read, write = context.Pipe(duplex=False)
                process = context.Process(
                    target=run_child, args=(fn, rank, tuple(args), env, held_back, write)
                )
                with write:
                    process.start()
                self.processes.append(process)
                self._pipes.append(read)
                self._known.add(psutil.Process(process.pid))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def poll(self, timeout_s: float) -> bool:
        """Collect errors and exit codes, and return whether any child is still running."""
        running = [process.sentinel for process in self.processes if process.exitcode is None]
        multiprocessing.connection.wait([*running, *self._pipes], timeout_s if running else 0)
        codes = [process.exitcode for process in self.processes]
        for pipe in [pipe for pipe in self._pipes if pipe.poll()]:
            self._pipes.remove(pipe)
            with pipe, contextlib.suppress(EOFError, OSError):
                self.failures.append(pipe.recv())
        bad = [rank for rank, code in enumerate(codes) if code]
        if self.first_bad is None and bad:
            # A child that died without an error is the cause: the errors of others may only report its death.
            self.first_bad = min(bad, key=lambda rank: any(each.rank == rank for each in self.failures))
        return None in codes

    def processes_below(self) -> list[psutil.Process]:
        """The children and their descendants, even those that have been orphaned since the last look."""
        self._known = set(process_tree.alive(self._known))
        self._known.update(process_tree.descendants(*(process.pid for process in self._known)))
        return list(self._known)

    def end(self) -> None:
        if self.first_bad is not None or any(process.exitcode is None for process in self.processes):
            process_tree.end(self.processes_below, _TERM_TO_KILL_S)
        for process in self.processes:
            process.join(10)
        self.poll(0)
        for pipe in self._pipes:
            pipe.close()


def _wait(children: _Children, forwarder: SignalForwarder, arrived: collections.deque[int]) -> None:
    """Return once all children have ended, or the rest must be ended."""
    failed_at = looked_at = None
    while children.poll(0.05):
        while arrived:
            forwarder.on_signal(arrived.popleft())
        forwarder.tick()
        now = time.monotonic()
        if looked_at is None or now - looked_at > 2:
            looked_at = now
            children.processes_below()
        if children.first_bad is None and not children.failures:
            continue
        failed_at, outcome = failed_at or now, forwarder.end.reported()
        if outcome is not None and outcome.is_a_stop and outcome.context.failure is None:
            continue  # An agreed stop: each ends in its own time.
        # Guards end their ranks by themselves, and one of them may have to ask Slurm first.
        patience_s = (
            5.0 if outcome is not None and outcome.code else 60.0 if forwarder.hub.has_listener() else 1.0
        )
        if now - failed_at > patience_s:
            return
    registry.flush()
    while arrived:
        forwarder.on_signal(arrived.popleft())


def _error(children: _Children, outcome: Outcome | None, reported: Outcome | None) -> BaseException | None:
    if outcome is not None:
        notice, progress = outcome.context.notice, outcome.progress
        if (
            notice is None
            or notice.cause is None
            or (outcome.context.failure and notice.cause is not Cause.INTERRUPTED)
        ):
            return Aborted(outcome.code, outcome.detail or outcome.reason)
        return Preempted(
            outcome.code,
            progress.step,
            Path(progress.checkpoint) if progress.checkpoint else None,
            notice.cause,
        )
    real = [failure for failure in children.failures if not failure.secondary]
    silent = children.first_bad is not None and all(
        each.rank != children.first_bad for each in children.failures
    )
    if real or (children.failures and not silent):
        return min(real or children.failures, key=lambda each: (not each.first, each.at)).error()
    if children.first_bad is None:
        return None
    code = children.processes[children.first_bad].exitcode
    how = f"exited with code {code}" if code > 0 else f"was killed by {_registry.name(-code)}"
    return PreemptError((reported and reported.detail) or f"rank {children.first_bad} {how}")


@contextlib.contextmanager
def _taking_signals(config: Config, on_signal: Callable[[int], None]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for signum in _stops.meanings(config.signal) if _registry.on_main_thread() else ():
            undo.enter_context(registry.subscribe(signum, on_signal, urgent=True))
            if config.mode == "managed" and not registry.is_claimed(signum):
                undo.enter_context(registry.claim(signum, lambda *_: None, owner="preempt.spawn"))
        yield
