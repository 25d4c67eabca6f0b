"""`preempt run`: runs one command, keeps it safe from Slurm's signals, and runs it again if that is wanted.

The supervisor has no signal handlers. It blocks the signals, and the loop of `watch.py` takes them one by
one. Its child is the `Subreaper`, whose child is the command. The supervisor ends once no descendant is left,
and its exit code is the job's true one, whatever a launcher or a wrapper script has made of that.
"""

from __future__ import annotations

import logging
import os
import signal
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import preempt_auto
from preempt._base import process_info, this_rank
from preempt._base.launch_context import RunContext
from preempt._base.log import log
from preempt._base.notice import Cause
from preempt._base.scheduler import Job, JobState
from preempt._job.state import chain, channel, identity
from preempt._job.state.file_names import tag
from preempt._job.state.job import current_job
from preempt._job.state.journal import Journal
from preempt._job.supervisor import environment
from preempt._job.supervisor.server import ChannelServer
from preempt._job.supervisor.srun import supervise_tasks
from preempt._job.supervisor.subreaper import Subreaper
from preempt.config import Config, signal_number

if TYPE_CHECKING:
    from preempt._base.outcome import Outcome
    from preempt._job.supervisor.watch import WatchResult


def supervise(
    command: Sequence[str], config: Config, *, restart: bool, retry: int = 0, auto: bool = False
) -> int:
    """Run `command` to its end, and return the job's exit code.

    `restart`, `retry` and `auto` are the flags of `preempt run`. This function blocks the process's signals
    and changes its environment, and undoes neither. So the process should exit afterwards.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, _awaited_signals(config))
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it were ignored, children would leave no exit status.
    job = current_job()
    is_outermost = not channel.folder_of_supervisor()
    may_run_again = restart or retry > 0
    if config.chain:
        chain.join()
    if may_run_again:
        _ensure_job_folder(job)

    is_a_links_command = is_outermost and chain.is_link(job)
    command_digest = tag(*command)
    if job is not None and is_a_links_command and _link_skips_command(job, command_digest):
        return 0

    name = _name_of_command(job, may_run_again=may_run_again)
    _change_context(command=name)
    chain_journal = None  # From our entries there, the chain's later links learn whether it has finished.
    if is_a_links_command and this_rank.task() == 0:
        chain_journal = Journal(job)
        chain_journal.add("command", token=name)
    if auto:
        os.environ[preempt_auto.ENV] = "1"

    launched = supervise_tasks(command)
    is_heterogeneous = ":" in command
    if launched != list(command) and not is_heterogeneous:
        # The tasks have supervisors now, and we leave these two flags to them. They see more than we do,
        # and their retry needs no new step.
        launched = supervise_tasks(command, *_flags_for_tasks(retry, auto))
        retry = 0
        auto = False
    if restart or retry:
        _change_context(retries_left=retry, launcher=RunContext.current().launcher or name)

    while True:
        result = _run_once(launched, config, job, may_retry=retry > 0, auto=auto)
        if chain_journal is not None and result.code == 0:
            chain_journal.add(
                "command succeeded", token=name, words=command_digest, trained=result.has_trained
            )
        wants_a_restart = restart and _may_restart(result.stop)
        if not result.is_retried and not wants_a_restart:
            return result.code

        restarts = RunContext.current().restarts + 1
        _change_context(restarts=restarts)
        if result.is_retried:
            retry -= 1
            _change_context(retries_left=retry)
        if not result.is_retried or this_rank.task() == 0:  # All tasks retry together, so one line will do.
            log.info("running the command again (restart %d)", restarts)


def _warning_signals(config: Config) -> set[signal.Signals]:
    """Return the signals that Slurm may send as a warning. By default, each of them kills a process."""
    return {signal.SIGUSR1, signal.SIGUSR2, signal_number(config.signal)}


def _awaited_signals(config: Config) -> set[signal.Signals]:
    """Return all signals that the supervisor blocks and waits for."""
    return {*_warning_signals(config), signal.SIGTERM, signal.SIGINT, signal.SIGCHLD}


def _change_context(**changes: Any) -> None:
    """Change the launch context of this process, and of the processes that it starts from now on."""
    os.environ.update(RunContext.current().to_env(**changes))


def _ensure_job_folder(job: Job | None) -> None:
    """Choose a folder that all starts of the command share, unless a batch job provides one."""
    if identity.job_folder(job) is not None:
        return
    if job is not None and job.step:
        root = identity.slurm_folder(job) / f"step{job.step}"  # All tasks of one srun come to this path.
    else:
        root = identity.new_folder("restart")
    _change_context(root=str(root))


def _link_skips_command(job: Job, command_digest: str) -> bool:
    """Whether the chain has been stopped or has finished. If so, task 0 logs which."""
    reason = chain.stays_stopped(job)
    if reason is None and chain.has_finished(job, command_digest):
        folder = identity.job_folder(job)
        reason = f"the chain has finished, so this link skips its command. Its runs are in {folder}"
    if reason is None:
        return False
    log.log(logging.INFO if this_rank.task() == 0 else logging.DEBUG, "%s", reason)
    return True


def _name_of_command(job: Job | None, *, may_run_again: bool) -> str:
    """Return a name that is the same in all tasks of a step, and differs between the job's commands."""
    if job is None or not job.step or job.tasks == 1:
        return os.urandom(4).hex()  # No other task needs to know the name.
    if os.environ.get("SLURM_TASK_PID") == str(os.getpid()):
        return tag(job.step)  # This supervisor is the task itself, so the step has no other command.

    # The task is a script, which may run several commands. Their arguments may differ from task to task, so
    # each task counts its commands in the journal, and the count names the command.
    journal = Journal(job)
    counter = f"commands-{tag(job.step, str(this_rank.task()), str(may_run_again))}"
    earlier_commands = len(journal.read_this_start(counter))
    journal.add("command", meeting=counter)
    return tag(job.step, str(may_run_again), str(earlier_commands))


def _flags_for_tasks(retry: int, auto: bool) -> list[str]:
    flags = []
    if retry:
        flags.append(f"--retry={retry}")
    if auto:
        flags.append("--auto")
    return flags


def _run_once(
    command: Sequence[str], config: Config, job: Job | None, *, may_retry: bool, auto: bool
) -> WatchResult:
    """Start the command, and watch it until all of its processes are gone."""
    server = ChannelServer()
    step = job.step if job else ""
    _change_context(launched_at=time.time(), mounts=process_info.mounts(), step=step)
    server.offer_variables()
    env = environment.for_command(server.folder, _warning_signals(config))
    subreaper = Subreaper(command, env, server.folder)

    # This import takes longer than all before it, so we do it only once the command is running.
    from preempt._job.supervisor.watch import CommandWatch

    watch = CommandWatch(subreaper, config, server, _awaited_signals(config), may_retry=may_retry, auto=auto)
    return watch.run()


def _may_restart(stop: Outcome | None) -> bool:
    """Whether `--restart` applies: the command wants to run again, and the job is not about to end."""
    if stop is None or stop.code != os.EX_TEMPFAIL:
        return False
    if stop.comes_back:
        return False  # The job has been requeued, so Slurm will run the command again.
    notice = stop.context.notice
    if notice is not None and notice.cause is Cause.DEADLINE:
        return False
    return stop.state in (JobState.NO_SLURM, JobState.RUNNING, JobState.UNKNOWN)
