"""`preempt run`: one command, kept safe from signals, and perhaps run again.

The supervisor blocks the signals and takes them in a loop, so it has no handlers. Its child is the
`Subreaper`, whose child is the command. It ends once no descendant is left, with the job's true exit code.
"""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from preempt._context import RunContext
from preempt._run import channel, run_dir
from preempt._run.job import current_job
from preempt._scheduler import JobState
from preempt._waits import waits
from preempt.config import Config, signal_number
from preempt.launch.srun import supervise_tasks
from preempt.launch.subreaper import Subreaper
from preempt.notice import Cause

if TYPE_CHECKING:
    from preempt._outcome import Outcome
    from preempt.launch.forwarder import SignalForwarder

_TICK_S = 0.1
_SI_KERNEL = 0x80


def supervise(command: Sequence[str], config: Config, *, restart: bool) -> int:
    """Run `command` to its end, and return the job's exit code. Takes this process's signals for good."""
    held_back = {signal.SIGUSR1, signal.SIGUSR2, signal_number(config.signal)}
    awaited = {*held_back, signal.SIGTERM, signal.SIGINT, signal.SIGCHLD}
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If ignored, children would leave no exit status.
    job = current_job()
    if restart and run_dir.job_folder(job) is None:
        os.environ.update(RunContext.current().to_env(root=str(run_dir.new_folder("restart"))))
    while True:
        folder = channel.make_folder()
        subreaper = Subreaper(
            supervise_tasks(command), _environment(folder), held_back - {signal.SIGCHLD}, folder
        )
        code, outcome = _run_to_end(subreaper, config, folder, awaited)
        if not (restart and outcome is not None and _may_run_again(outcome)):
            return code
        from preempt._log import log

        context = RunContext.current()
        os.environ.update(context.to_env(restarts=context.restarts + 1))
        log.info("running the command again (restart %d)", context.restarts + 1)


def _environment(folder: Path) -> dict[str, str]:
    site = str(Path(__file__).with_name("site"))
    rest = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry not in (site, "")]
    return {
        # After 30 s torchrun would kill workers that are still saving.
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "86400",
        **os.environ,
        "PYTHONPATH": os.pathsep.join([site, *rest]),
        channel.ENV: str(folder),
    }


def _run_to_end(
    subreaper: Subreaper, config: Config, folder: Path, awaited: set[signal.Signals]
) -> tuple[int, Outcome | None]:
    # Only now that the command is running, since these imports take longer than all before them.
    from preempt._log import log
    from preempt.launch import process_tree
    from preempt.launch.forwarder import SignalForwarder

    forwarder = SignalForwarder(
        config,
        folder,
        lambda: [each for each in process_tree.descendants(os.getpid()) if each.pid != subreaper.pid],
    )
    try:
        _tell_end_time(forwarder)
        exited_at = guarded_at = time.monotonic()
        while True:
            arrived = signal.sigtimedwait(awaited, _TICK_S)
            if arrived is not None and arrived.si_signo != signal.SIGCHLD:
                forwarder.on_signal(arrived.si_signo, from_terminal=arrived.si_code == _SI_KERNEL)
                continue
            subreaper.poll()
            if subreaper.done:
                break
            forwarder.tick()
            now, outcome = time.monotonic(), forwarder.channel.outcome()
            if outcome is not None and outcome.context.failure is not None and outcome.is_a_stop:
                # The launcher would wait for ever on the frozen rank that the others have given up on.
                process_tree.send(
                    process_tree.where(forwarder.below(), process_tree.is_frozen), signal.SIGKILL
                )
            if subreaper.code is None:
                exited_at = guarded_at = now
            elif forwarder.channel.has_listener(trust_remote=now - exited_at < config.lead_s):
                guarded_at = now  # Slurm's SIGTERM has killed a shell, and the ranks below it are saving.
            elif now - guarded_at > (waits.linger_s if subreaper.code == 0 or outcome is not None else 2.0):
                if names := process_tree.names(forwarder.below()):
                    log.warning("the command has ended, so what it left running is ended too: %s", names)
                break
        process_tree.end(forwarder.below, patience_s=2.0)
        assert subreaper.code is not None
        outcome = forwarder.finalize(subreaper.code)
        return (subreaper.code if outcome is None else outcome.code), outcome
    finally:
        forwarder.close()


def _tell_end_time(forwarder: SignalForwarder) -> None:
    """For guards that cannot ask Slurm. One supervisor does this, on a thread, as Slurm may be slow."""
    from preempt import _threads

    job = current_job()
    if job is not None and forwarder.is_outermost and os.environ.get("SLURM_PROCID", "0") == "0":

        def ask() -> None:
            if (end_time := job.query().end_time) is not None:
                forwarder.channel.set_end_time(end_time)

        _threads.start("end-time", ask)


def _may_run_again(outcome: Outcome) -> bool:
    notice = outcome.context.notice
    out_of_time = notice is not None and notice.cause is Cause.DEADLINE
    allocation_stands = outcome.state in (JobState.NO_SLURM, JobState.RUNNING, JobState.UNKNOWN)
    return outcome.code == os.EX_TEMPFAIL and allocation_stands and not outcome.comes_back and not out_of_time
