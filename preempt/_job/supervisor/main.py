"""`preempt run`: one command, kept safe from signals, and perhaps run again.

The supervisor blocks the signals and takes them in a loop, so it has no handlers. Its child is the
`Subreaper`, whose child is the command. It ends once no descendant is left, with the job's true exit code.
"""

from __future__ import annotations

import functools
import logging
import os
import signal
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import preempt_auto
from preempt._base import process_info, this_rank, threads
from preempt._base.launch_context import RunContext
from preempt._base.log import log
from preempt._base.notice import Cause
from preempt._base.scheduler import Job, JobState
from preempt._base.waits import waits
from preempt._job.state import chain, channel, run_dir
from preempt._job.state.job import current_job
from preempt._job.state.journal import Journal
from preempt._job.supervisor import environment
from preempt._job.supervisor.server import Hub
from preempt._job.supervisor.srun import supervise_tasks
from preempt._job.supervisor.subreaper import Subreaper
from preempt.config import Config, signal_number

if TYPE_CHECKING:
    from preempt._base.outcome import Outcome
    from preempt._job.supervisor.forwarder import SignalForwarder

_TICK_S = 0.1
_SAME_SENDING_S = 0.02
_SEARCH_S = 3.0
_FIRST_TRAINER_S = 900.0
_SI_KERNEL = 0x80


def supervise(
    command: Sequence[str], config: Config, *, restart: bool, retry: int = 0, auto: bool = False
) -> int:
    """Run `command` to its end, and return the job's exit code. Takes this process's signals for good."""
    held_back = {signal.SIGUSR1, signal.SIGUSR2, signal_number(config.signal)}
    awaited = {*held_back, signal.SIGTERM, signal.SIGINT, signal.SIGCHLD}
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If ignored, children would leave no exit status.
    job, is_outermost = current_job(), not channel.folder_of_supervisor()
    if config.chain:
        chain.join()
    if (restart or retry) and run_dir.job_folder(job) is None:
        # The tasks of one srun must all come to the same folder.
        root = (
            run_dir.slurm_folder(job) / f"step{job.step}"
            if job and job.step
            else run_dir.new_folder("restart")
        )
        _change_context(root=str(root))
    is_a_links_command, words = is_outermost and chain.is_link(job), run_dir.tag(*command)
    if job is not None and is_a_links_command and (why := _why_this_link_ends(job, words)):
        log.log(logging.DEBUG if this_rank.task() else logging.INFO, "%s", why)
        return 0
    name = _name_of_command(job, may_run_again=restart or retry > 0)
    _change_context(command=name)
    # From these entries, the chain's later links learn whether it has finished.
    journal = Journal(job) if is_a_links_command and this_rank.task() == 0 else None
    if journal is not None:
        journal.add("command", token=name)
    if auto:
        os.environ[preempt_auto.ENV] = "1"
    launched = supervise_tasks(command)
    # The supervisors in the tasks see more, and need no new step for a retry.
    if launched != list(command) and ":" not in command:
        flags = [f"--retry={retry}"] * bool(retry) + ["--auto"] * auto
        launched, retry, auto = supervise_tasks(command, *flags), 0, False
    if restart or retry:
        _change_context(retries_left=retry, launcher=RunContext.current().launcher or name)
    while True:
        hub = Hub()
        _change_context(launched_at=time.time(), mounts=process_info.mounts(), step=job.step if job else "")
        hub.offer_variables()
        subreaper = Subreaper(launched, environment.for_command(hub.folder, held_back), hub.folder)
        code, outcome, trained, retries_now = _run_to_end(
            subreaper, config, hub, awaited, may_retry=retry > 0, auto=auto
        )
        if journal is not None and code == 0:
            journal.add("command succeeded", token=name, words=words, trained=trained)
        if not (retries_now or (restart and outcome is not None and _may_run_again(outcome))):
            return code
        restarts = RunContext.current().restarts + 1
        _change_context(restarts=restarts)
        if retries_now:
            _change_context(retries_left=(retry := retry - 1))
        if not (retries_now and this_rank.task()):
            log.info("running the command again (restart %d)", restarts)


def _name_of_command(job: Job | None, *, may_run_again: bool) -> str:
    """The same in all tasks of a step, and another for each of the job's commands."""
    if job is None or not job.step or job.tasks == 1:
        return os.urandom(4).hex()
    if os.environ.get("SLURM_TASK_PID") == str(os.getpid()):
        return run_dir.tag(job.step)
    # The task is a script, which may run several commands. Their words may differ from task to task.
    journal = Journal(job)
    counter = f"commands-{run_dir.tag(job.step, str(this_rank.task()), str(may_run_again))}"
    earlier = len(journal.read_this_start(counter))
    journal.add("command", meeting=counter)
    return run_dir.tag(job.step, str(may_run_again), str(earlier))


def _why_this_link_ends(job: Job, words: str) -> str | None:
    if why := chain.stays_stopped(job):
        return why
    if chain.has_finished(job, words):
        folder = run_dir.job_folder(job)
        return f"the chain has finished, so this link skips its command. Its runs are in {folder}"
    return None


def _change_context(**changes: Any) -> None:
    os.environ.update(RunContext.current().to_env(**changes))


def _run_to_end(
    subreaper: Subreaper,
    config: Config,
    hub: Hub,
    awaited: set[signal.Signals],
    *,
    may_retry: bool,
    auto: bool,
) -> tuple[int, Outcome | None, bool, bool]:
    """The job's exit code, the stop that has ended it, whether a guard has finished, and whether to retry."""
    # Only now that the command is running, since these imports take longer than all before them.
    from preempt._job.supervisor import process_tree
    from preempt._job.supervisor.forwarder import SignalForwarder
    from preempt._job.supervisor.retry import RetryRound

    retry = RetryRound(current_job()) if may_retry else None
    forwarder = SignalForwarder(
        config,
        hub,
        lambda: [each for each in process_tree.descendants(os.getpid()) if each.pid != subreaper.pid],
        is_command=True,
    )
    try:
        _tell_end_time(forwarder)
        began_at = exited_at = guarded_at = searched_at = time.monotonic()
        while True:
            if _take_a_signal(forwarder, subreaper, awaited, _TICK_S):
                continue
            subreaper.poll()
            if subreaper.done:
                break
            forwarder.tick()
            now = time.monotonic()
            if now - searched_at > _SEARCH_S:
                searched_at = now
                _kill_frozen_ranks(forwarder)
            if auto and now - began_at > _FIRST_TRAINER_S:
                auto = False
                _warn_if_no_trainer(forwarder, "yet")
            if retry is not None and (overdue_s := retry.overdue_s(forwarder.end.reported)) > 0:
                process_tree.send(forwarder.below(), signal.SIGKILL)
                if overdue_s > waits.retry_meeting_s:  # They are stuck in the kernel.
                    forwarder.give_up_retry(forwarder.end.reported())
                    retry = None
            if subreaper.code is None:
                exited_at = guarded_at = now
            elif hub.has_listener(trust_remote=now - exited_at < config.lead_s):
                guarded_at = now  # Slurm's SIGTERM has killed a shell, and the ranks below it are saving.
            elif now - exited_at < config.lead_s and _may_yet_save(forwarder, subreaper.code):
                guarded_at = now
            elif now - guarded_at > (
                waits.linger_s if subreaper.code == 0 or forwarder.end.reported() else 2
            ):
                if names := process_tree.names(forwarder.below()):
                    text = "the command has ended, so what it left running is ended too: %s"
                    threads.Timebox().run(functools.partial(log.warning, text, names))
                break
        process_tree.end(forwarder.below, patience_s=2.0)
        # Slurm may signal the command first.
        while _take_a_signal(forwarder, subreaper, awaited - {signal.SIGCHLD}, 0):
            pass
        assert subreaper.code is not None
        if auto:
            _warn_if_no_trainer(forwarder, "at all")
        outcome, reported = forwarder.finalize(subreaper.code, subreaper.pid), forwarder.end.reported()
        again = retry is not None and retry.agrees(outcome, forwarder)
        if retry is not None and not again:
            outcome = forwarder.give_up_retry(outcome)
        code = subreaper.code if outcome is None else outcome.code
        return code, outcome, reported is not None and reported.code == 0, again
    finally:
        forwarder.close()


def _may_yet_save(forwarder: SignalForwarder, code: int) -> bool:
    """Whether a signal to all processes has killed a shell whose ranks are still on their way to a guard."""
    from preempt._job.supervisor import process_tree

    if code - 128 not in forwarder.notices or forwarder.end.reported() is not None:
        return False
    return bool(process_tree.where(forwarder.below(), process_tree.may_enter_a_guard))


def _take_a_signal(
    forwarder: SignalForwarder, subreaper: Subreaper, awaited: set[signal.Signals], timeout_s: float
) -> bool:
    from preempt._job.supervisor import process_tree

    arrived = signal.sigtimedwait(awaited, timeout_s)
    if arrived is None or arrived.si_signo == signal.SIGCHLD:
        return False
    # Some sites signal every descendant, one after the other. The subreaper blocks signals, so it shows that.
    if not process_tree.is_pending(subreaper.pid, arrived.si_signo):
        time.sleep(_SAME_SENDING_S)
    sent_to_all = process_tree.is_pending(subreaper.pid, arrived.si_signo)
    forwarder.on_signal(
        arrived.si_signo, from_terminal=arrived.si_code == _SI_KERNEL, sent_to_all=sent_to_all
    )
    return True


def _warn_if_no_trainer(forwarder: SignalForwarder, when: str) -> None:
    if not this_rank.task() and not (forwarder.hub.entries(channel.OPEN) or forwarder.end.reported()):
        text = "--auto has seen no Lightning or Hugging Face Trainer train %s, so nothing is saved at a stop"
        threads.Timebox().run(functools.partial(log.warning, text, when))


def _kill_frozen_ranks(forwarder: SignalForwarder) -> None:
    """A launcher would wait for ever on a frozen rank that the others have given up on."""
    from preempt._job.supervisor import process_tree

    if frozen := process_tree.where(forwarder.below(), process_tree.is_frozen):
        outcome = forwarder.end.reported()
        if outcome is not None and outcome.context.failure is not None and outcome.is_a_stop:
            process_tree.send(frozen, signal.SIGKILL)


def _tell_end_time(forwarder: SignalForwarder) -> None:
    """For guards that cannot ask Slurm. One supervisor does this, on a thread, as Slurm may be slow."""
    job = current_job()
    if job is not None and forwarder.is_outermost and this_rank.task() == 0:

        def ask() -> None:
            if (end_time := job.query().end_time) is not None:
                forwarder.hub.set_end_time(end_time)

        threads.start("end-time", ask)


def _may_run_again(outcome: Outcome) -> bool:
    notice = outcome.context.notice
    out_of_time = notice is not None and notice.cause is Cause.DEADLINE
    allocation_stands = outcome.state in (JobState.NO_SLURM, JobState.RUNNING, JobState.UNKNOWN)
    return outcome.code == os.EX_TEMPFAIL and allocation_stands and not outcome.comes_back and not out_of_time
