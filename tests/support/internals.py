"""Every use that the tests make of a guard's private names. A change to those is followed here alone.

Prefer the public API or the run's record. The functions that load torch import it when they are called.
"""

import json
import os
import time

from preempt._base import waits
from preempt._base.launch_context import RunContext
from preempt._base.notice import Failure
from preempt._run import run_dir

# The environment.


def restart_env(root, restarts=0):
    """What `preempt run --restart` gives a command that it has run `restarts` times before."""
    return RunContext(str(root), restarts).to_env()


def restarts():
    """How often Slurm or a supervisor has started this job before. It needs no guard."""
    return int(os.environ.get("SLURM_RESTART_COUNT") or 0) + RunContext.current().restarts


def waits_env(**seconds):
    """Changes the product's fixed waits in the processes that get this environment."""
    return {waits.ENV: json.dumps(seconds)}


# What a rank knows.


def stop_was_asked(guard):
    """This rank has heard of a reason to stop, from any rank."""
    return bool(guard._attempt._state.stops)


def stop_was_agreed(guard):
    return guard._attempt.has_stopped


def notice_is_pending(guard):
    """A save or a stop was asked for, on any rank, and the ranks have yet to act on it."""
    return guard._attempt._coordinator.agreement.busy


def next_step_is_checked(guard):
    """The next `guard.step()` will look for work, instead of only counting."""
    return guard._gate.limit == 0


def failure_is_known(guard):
    return guard._attempt._state.has_seen(Failure)


def watches_children(guard):
    """Some child that was given to `guard.watch` has not been seen to end."""
    return bool(guard._attempt._children._watched)


def has_requeued_early(guard):
    """The job was requeued in the middle of a save."""
    return guard._attempt._requeuer.requeued_early is not None


def has_seen_a_request(guard):
    """It has come across a file of `preempt save` or `preempt stop`, be it a stale one."""
    return bool(guard._attempt._folder.held.mailbox._seen)


def first_known_end_time(guard):
    """The end of the job as Slurm first gave it to the timer. None until then."""
    from preempt._job.ending.deadline import _first_query

    return _first_query(guard._attempt._state.job)[0].end_time if _first_query.cache_info().currsize else None


def wait_for_saves(guard):
    """Return once the background save, if there is one, is committed."""
    guard._attempt._saver.wait()


# Changes to a rank.


def count_a_step_twice(guard):
    guard._gate.steps += 1


def pretend_saves_take(guard, seconds):
    wait_for_saves(guard)
    guard._attempt._saved_work.save_s = seconds


def take_idle_steps(guard, count):
    """Step `count` times, and fail if a step does more than count. Returns the collectives that they made."""
    from preempt._ranks import stuck

    attempt, before = guard._attempt, sum(stuck.collectives_issued().values())
    attempt.after_step = None
    for _ in range(count):
        guard.step()
    del attempt.after_step
    return sum(stuck.collectives_issued().values()) - before


def on_broadcast_of_a_notice(tell):
    """Call `tell` with what the notice is about, such as "SIGUSR2", when the ranks agree on it."""
    from preempt._ranks import group

    broadcast = group.broadcast
    group.broadcast = lambda value: (tell(value["what"]), broadcast(value))[1]


def before_each_commit(wait):
    from preempt._checkpoint.manager import CheckpointManager

    commit = CheckpointManager._commit
    CheckpointManager._commit = lambda *args: (wait(), commit(*args))[1]


def pretend_peers_are_on_other_hosts():
    from preempt._base import process_info

    process_info.state = lambda _: None


def pretend_collectives_need_a_device():
    """As NCCL's do. Until the ranks have met, a collective of ours would then have to guess its device."""
    import torch

    from preempt._ranks import group
    from preempt._training.coordinator import RankCoordinator

    def join(*args):
        group._device = None
        stock(*args)
        group._device = lambda: torch.device("cpu")

    stock, RankCoordinator.join = RankCoordinator.join, join
    group.device_kind = lambda: "cuda"


def pretend_the_group_has_no_store():
    from preempt._ranks import store

    store.of_group = lambda: None


def apply_mode(config):
    """Hand out the signals as an adapter does before training."""
    from preempt.integrations import _modes

    _modes.apply_mode(config)


# Changes to the test's own process.


def forget_the_job():
    """Undo what a process that has pretended to be in a Slurm job keeps until it ends."""
    from preempt._job.ending import listener
    from preempt._job.slurm import client

    listener.stop()
    prepared, client._prepared = client._prepared, None
    if prepared is not None and prepared.process is not None:
        prepared.process.kill()
        prepared.process.wait()


def pretend_new_process():
    """The runs that this process has opened so far then count as those of an earlier job."""
    run_dir._first_call_at.cache_clear()


def pretend_restart(monkeypatch, root, restarts=0):
    pretend_new_process()
    for name, value in restart_env(root, restarts).items():
        monkeypatch.setenv(name, value)


def pretend_each_guard_has_a_new_process(monkeypatch):
    monkeypatch.setattr("preempt._run.run_dir.next_ordinal", lambda: "0")
    monkeypatch.setattr("preempt._run.run_dir.first_guard_at", time.time)


def spy_on_the_timer(monkeypatch):
    """Returns a list that gets each (step_s, save_s) that the timer plans with. The timer keeps no margin."""
    seen = []
    monkeypatch.setattr(
        "preempt._job.ending.deadline.margin_s",
        lambda _lead, _allotted, *measured: seen.append(measured) or 0,
    )
    return seen
