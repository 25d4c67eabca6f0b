"""`preempt.spawn`, as it runs in the parent process. The children's side is in `spawn_child.py`.

`torch.multiprocessing.spawn` does not fit a job that is stopped by signals. Its parent dies of the signal, or
it kills all children as soon as the first one exits with code 75, while the others may still be saving.

Our parent acts as a supervisor, as `preempt run` does. It passes its signals on to the children's guards, and
waits for all children. If they die before a guard has ended the job, the parent ends it for them. Finally it
raises what the children have raised, so that the script exits with the right code.
"""

from __future__ import annotations

import collections
import contextlib
import math
import multiprocessing.connection
import os
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import psutil

from preempt._base.launch_context import RunContext
from preempt._base.notice import Cause
from preempt._base.outcome import Outcome
from preempt._base.scheduler import Job, JobState
from preempt._job.ending import listener
from preempt._job.state import channel
from preempt._job.state.job import current_job
from preempt._job.supervisor import process_tree
from preempt._job.supervisor.forwarder import SignalForwarder
from preempt._job.supervisor.server import ChannelServer
from preempt._run import run_dir
from preempt._training.spawn_child import ChildError, run_child
from preempt._training.timing import Throttle
from preempt._training.watched_processes import describe_exit
from preempt.config import Config, signal_number
from preempt.errors import Aborted, ConfigError, PreemptError, preempted_from
from preempt.signals import _registry, _stops
from preempt.signals._registry import registry

_TERM_TO_KILL_S = 3.0
_POLL_S = 0.05
_LOOK_FOR_DESCENDANTS_EVERY_S = 2.0


def spawn(fn: Callable[..., object], args: Sequence[Any] = (), nprocs: int = 1) -> None:
    """Call `fn(rank, *args)` in `nprocs` new processes, and wait for all of them.

    Use this in place of `torch.multiprocessing.spawn`. Call it in the parent process, outside any guard, and
    open the guard inside `fn`. The signals that the parent gets are passed on to the children's guards.

    If a child fails, the others are ended, and the first real error is raised in the parent. The child's
    traceback is shown as its cause. Errors that only say that another rank has gone are passed over.

    Args:
        fn: The function that each process runs. It must be defined at the top level of a module.
        args: Its further arguments, after the rank. They must be picklable.
        nprocs: The number of processes.

    Raises:
        Preempted: The children have stopped. Let it pass, so that the script exits with the right code.
        PreemptError: An argument is not valid, or a child has died with no exception.

    Example:
        ::

            def train(rank, world_size):
                ...  # Call init_process_group, and then open the guard.

            if __name__ == "__main__":
                preempt.spawn(train, args=(4,), nprocs=4)
    """
    if not callable(fn):
        raise ConfigError(f"fn={fn!r} is not callable. Give a function that takes the rank first.")
    if not isinstance(args, tuple | list):
        raise ConfigError(f"args={args!r} is not a tuple. For one argument, write args=({args!r},).")
    is_whole_number = isinstance(nprocs, int) and not isinstance(nprocs, bool)
    if not is_whole_number or nprocs < 1:
        raise ConfigError(f"nprocs={nprocs!r} is not valid. Use a whole number, 1 or more.")
    run_ranks(fn, args, nprocs, "spawn")


def run_ranks(
    fn: Callable[..., object],
    args: Sequence[Any],
    nprocs: int,
    start_method: str,
    config: Config | None = None,
) -> None:
    """Do the work of `spawn`. Adapters call this, as they know the start method and the guards' options."""
    config = Config(config)
    ranks = _RankProcesses()
    listener.start(config)
    forwarder = SignalForwarder(config, ChannelServer(), ranks.processes_below, is_command=False)
    arrived_signals: collections.deque[int] = collections.deque()
    job = current_job()
    environment = _childrens_environment(forwarder, job)
    try:
        with _receiving_signals(config, arrived_signals.append):
            for signum, at in _stops.take_deferred().items():
                forwarder.on_signal(signum, at)
            try:
                ranks.start(fn, args, nprocs, start_method, environment, signal_number(config.signal))
                _wait_for_ranks(ranks, forwarder, arrived_signals)
            finally:
                ranks.end()
            outcome = forwarder.finalize(ranks.exit_code_for_shell, os.getpid())
            if outcome is not None and outcome.state not in (JobState.NO_SLURM, JobState.UNKNOWN):
                _stops.absorb_sigterm()  # Slurm's SIGTERM after a requeue must not replace our exit code.
            reported = forwarder.end.reported()
            error = _error_of_outcome(outcome) if outcome else _error_of_ranks(ranks, reported)
    finally:
        forwarder.close()
    if error is None and job is not None:
        _keep_stops_for_the_next_guard(forwarder)
    listener.take_over(outcome or reported)
    if error is not None:
        raise error


def _childrens_environment(forwarder: SignalForwarder, job: Job | None) -> dict[str, str]:
    """Return the variables that tell the children's guards where we are, and which training is theirs."""
    scope = f"{run_dir.next_ordinal()}."
    context = RunContext.current().to_env(scope=scope, step=job.step if job else "")
    return {channel.ENV: str(forwarder.server.folder), **context}


@contextlib.contextmanager
def _receiving_signals(config: Config, on_signal: Callable[[int], None]) -> Iterator[None]:
    """During the block, call `on_signal` for each signal that a guard would handle."""
    with contextlib.ExitStack() as undo:
        if _registry.on_main_thread():  # Python sets handlers on the main thread only.
            for signum in _stops.meanings(config.signal):
                undo.enter_context(registry.subscribe(signum, on_signal, urgent=True))
                if config.mode == "managed" and not registry.is_claimed(signum):
                    # This handler does nothing. It keeps the signal from ending the parent.
                    undo.enter_context(registry.claim(signum, lambda *_: None, owner="preempt.spawn"))
        yield


def _keep_stops_for_the_next_guard(forwarder: SignalForwarder) -> None:
    """A stop that came too late for these children must still stop the script's next training."""
    for signum, notice in forwarder.notices.items():
        if notice.cause in (Cause.WARNING, Cause.TERMINATED):
            _stops.defer(signum, at=notice.at)


class _RankProcesses:
    """The child processes, one for each rank, and what we know about how they have ended."""

    def __init__(self) -> None:
        self.processes: list[Any] = []
        self.errors: list[ChildError] = []
        """The exceptions that children have sent us."""
        self.first_failed_rank: int | None = None
        """The rank that we first saw exit with a code other than 0."""
        self._error_pipes: list[multiprocessing.connection.Connection] = []
        self._known_processes: set[psutil.Process] = set()

    @property
    def has_trouble(self) -> bool:
        """Whether some child has raised an exception, or has exited with a code other than 0."""
        return self.first_failed_rank is not None or bool(self.errors)

    @property
    def exit_code_for_shell(self) -> int:
        """The exit code of the rank that failed first, or 0. As in a shell, signal N gives 128 + N."""
        if self.first_failed_rank is None:
            return 0
        code: int = self.processes[self.first_failed_rank].exitcode
        return 128 - code if code < 0 else code

    def has_sent_an_error(self, rank: int) -> bool:
        return any(error.rank == rank for error in self.errors)

    def start(
        self,
        fn: Callable[..., object],
        args: Sequence[Any],
        nprocs: int,
        start_method: str,
        environment: dict[str, str],
        warning_signal: int,
    ) -> None:
        import torch.multiprocessing  # Its way of pickling shares tensors with the children.

        context: Any = torch.multiprocessing.get_context(start_method)
        # These signals would kill a child that is still importing. A child inherits which signals are
        # blocked, so we block them while we start it. They then wait until `run_child` has dealt with them.
        blocked = {signal.SIGUSR1, signal.SIGUSR2, warning_signal} - {signal.SIGTERM, signal.SIGINT}
        old_mask = signal.pthread_sigmask(signal.SIG_BLOCK, blocked)
        try:
            for rank in range(nprocs):
                our_end, childs_end = context.Pipe(duplex=False)
                arguments = (fn, rank, tuple(args), environment, blocked, childs_end)
                process = context.Process(target=run_child, args=arguments)
                with childs_end:
                    process.start()
                self.processes.append(process)
                self._error_pipes.append(our_end)
                self._known_processes.add(psutil.Process(process.pid))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, old_mask)

    def poll(self, timeout_s: float) -> bool:
        """Wait up to `timeout_s` for news, collect it, and return whether any child is still running."""
        sentinels = [process.sentinel for process in self.processes if process.exitcode is None]
        multiprocessing.connection.wait([*sentinels, *self._error_pipes], timeout_s if sentinels else 0)
        # We read the codes first. A child that has exited by now has sent its error before that.
        codes = [process.exitcode for process in self.processes]
        self._receive_errors()
        failed_ranks = [rank for rank, code in enumerate(codes) if code]
        if self.first_failed_rank is None and failed_ranks:
            # A child that died with no exception is the likely cause. The others may only report its death.
            silent_ranks = [rank for rank in failed_ranks if not self.has_sent_an_error(rank)]
            self.first_failed_rank = silent_ranks[0] if silent_ranks else failed_ranks[0]
        return None in codes

    def _receive_errors(self) -> None:
        """Each child sends at most one error. A pipe is also readable when its child has ended with none."""
        readable = [pipe for pipe in self._error_pipes if pipe.poll()]
        for pipe in readable:
            self._error_pipes.remove(pipe)
            with pipe, contextlib.suppress(EOFError, OSError):
                self.errors.append(pipe.recv())

    def processes_below(self) -> list[psutil.Process]:
        """Return the children and their descendants, also those that have become orphans."""
        self._known_processes = set(process_tree.alive(self._known_processes))
        pids = [process.pid for process in self._known_processes]
        self._known_processes.update(process_tree.descendants(*pids))
        return list(self._known_processes)

    def end(self) -> None:
        """Collect the children. Unless all have succeeded, first end whatever is left of them."""
        if self.first_failed_rank is not None or any(each.exitcode is None for each in self.processes):
            process_tree.end(self.processes_below, _TERM_TO_KILL_S)
        for process in self.processes:
            process.join(10)
        self.poll(0)
        for pipe in self._error_pipes:
            pipe.close()


def _wait_for_ranks(
    ranks: _RankProcesses, forwarder: SignalForwarder, arrived_signals: collections.deque[int]
) -> None:
    """Pass signals on until all children have ended, or until one has failed and the rest must be ended."""

    def forward_signals() -> None:
        while arrived_signals:
            forwarder.on_signal(arrived_signals.popleft())

    descendants_throttle = Throttle()
    failed_at: float | None = None
    while ranks.poll(_POLL_S):
        forward_signals()
        forwarder.tick()
        now = time.monotonic()
        if descendants_throttle.is_due(_LOOK_FOR_DESCENDANTS_EVERY_S):
            ranks.processes_below()  # We must know the descendants before they become orphans.
        if not ranks.has_trouble:
            continue
        if failed_at is None:
            failed_at = now
        if now - failed_at > _patience_s(forwarder):
            return
    registry.flush()
    forward_signals()


def _patience_s(forwarder: SignalForwarder) -> float:
    """Return how long the other children may go on, after one has ended with an error code."""
    outcome = forwarder.end.reported()
    if outcome is not None and outcome.code != 0:
        is_an_agreed_stop = outcome.is_a_stop and outcome.context.failure is None
        # After an agreed stop, each child ends in its own time. After a failure, its guard ends it soon.
        return math.inf if is_an_agreed_stop else 5.0
    if forwarder.server.has_signal_reader():
        return 60.0  # A guard is open. It ends its rank by itself, but may have to ask Slurm first.
    return 1.0


def _error_of_outcome(outcome: Outcome) -> BaseException:
    """Return what the parent raises when the job has been stopped."""
    stop = outcome.context.notice
    aborted = Aborted(outcome.code, outcome.detail or outcome.reason)
    if stop is None or stop.cause is None:
        return aborted
    if outcome.context.failure and stop.cause is not Cause.INTERRUPTED:
        return aborted
    return preempted_from(outcome, outcome.progress.step, stop.cause)


def _error_of_ranks(ranks: _RankProcesses, reported: Outcome | None) -> BaseException | None:
    """Return what the parent raises when the job has not been stopped. It is None if all children succeeded.

    `reported` is the outcome that a child's guard has sent us, if one has.
    """
    real_errors = [error for error in ranks.errors if not error.is_only_an_effect]
    if real_errors:
        return _earliest(real_errors).rebuild()
    rank = ranks.first_failed_rank
    has_died_silently = rank is not None and not ranks.has_sent_an_error(rank)
    if ranks.errors and not has_died_silently:
        return _earliest(ranks.errors).rebuild()
    if rank is None:
        return None
    if reported is not None and reported.detail:
        return PreemptError(reported.detail)
    return PreemptError(f"rank {rank} {describe_exit(ranks.processes[rank].exitcode)}")


def _earliest(errors: list[ChildError]) -> ChildError:
    """Return the error that the guards have found to be the first, or else the one that was sent first."""
    first_by_the_guards = [error for error in errors if error.has_failed_first]
    return min(first_by_the_guards or errors, key=lambda error: error.sent_at)
