"""What the tests submit. Only the functions that enter a guard load torch."""

import os
import subprocess
import sys
import time
from pathlib import Path

import submitit

import preempt
from tests.support.events import Rank, at, awaits, say, send
from tests.support.internals import restarts, stop_was_asked
from tests.support.processes import wait_for


def hold_with_no_guard():
    """Stay here until a signal handler leaves."""
    say("holding")
    time.sleep(120)


def describe():
    """What a `Guard()` would inherit, and who holds the signals."""
    return vars(preempt.Config()), {each.name: owner for each, owner in preempt.signals.owners().items()}


def count(events=(), before=lambda: None, **options):
    """Count to six. An event's place is a step, or "after", which is outside the guard."""
    task = submitit.JobEnvironment().global_rank
    before()
    if submitit.JobEnvironment().num_tasks > 1:
        import torch.distributed as dist

        store = Path(f"store-{submitit.JobEnvironment().job_id}-{restarts()}").absolute()
        dist.init_process_group("gloo", init_method=store.as_uri(), rank=task, world_size=2)
    state = {"seen": []}
    with preempt.Guard(**options) as guard:
        guard.resume(state=state)
        me = Rank({"events": events}, task, guard=guard)
        while guard.steps < 6:
            me.reach(guard.steps + 1)
            state["seen"].append(restarts())
            guard.step()
    me.reach("after")
    return {"seen": state["seen"], "dir": guard.dir}


def warn(me):
    """Send the warning, and let this very step be the one that the ranks stop after."""
    send(preempt.Config().signal)
    awaits(stop_was_asked)(me)


def swallow():
    try:
        return count([at(2, warn)])
    except preempt.Preempted:
        return "half done"


def again(times):
    if restarts() < times:
        Path(f"{submitit.JobEnvironment().paths.result_pickle}.save_tmp").touch()  # As a kill would leave it.
        sys.exit(75)
    return restarts()


def start_a_rank():
    """As Lightning's `ddp` launcher does under Hydra. Returns its exit code, and whether it left a result."""
    if "LOCAL_RANK" in os.environ:
        return "the other rank's value"
    command = [sys.executable, "-m", sys.modules["__main__"].__spec__.name, *sys.argv[1:], "hydra.run.dir=x"]
    code = subprocess.call(command, env={**os.environ, "LOCAL_RANK": "1"})
    return code, submitit.JobEnvironment().paths.result_pickle.exists()


def requeue_and_return():
    """Task 1 fails over the requeue that task 0 is about to ask for."""
    task = submitit.JobEnvironment().global_rank
    if restarts():
        return f"task {task} is done"
    if task == 1:
        raise ConnectionError("a peer has gone")
    wait_for(lambda: list(Path().glob(f"*/{submitit.JobEnvironment().job_id}_1_result.pkl")))
    preempt.requeue()
    return "half done"


class Unguarded(submitit.helpers.Checkpointable):
    def __init__(self):
        self.calls = 0

    def __call__(self):
        if (env := submitit.JobEnvironment()).global_rank:
            say("holding")
            wait_for(lambda: list(Path().glob(f"*/{env.job_id}_0_result.pkl")), "the end of task 0", 240)
            raise ConnectionError("a peer has gone")
        if not self.calls:
            hold_with_no_guard()
        return self.calls

    def checkpoint(self, *args, **kwargs):
        self.calls += 1
        return super().checkpoint(*args, **kwargs)


class Guarded(submitit.helpers.Checkpointable):
    """Its own attributes are its state. A step is half done while `done` lags behind `begun`."""

    def __init__(self, stop_at, goes_on=True):
        self.stop_at, self.goes_on = stop_at, goes_on
        self.begun = self.done = 0
        self.calls = []

    def __call__(self):
        Path(f"{submitit.JobEnvironment().paths.submitted_pickle}.save_tmp").touch()
        with preempt.Guard(save_every_steps=1) as guard:
            try:
                while self.done < 6:
                    self.begun += 1
                    if self.begun in self.stop_at:
                        warn(Rank({}, guard=guard))
                    self.done += 1
                    guard.step()
            finally:
                self.done = None
        return self.calls

    def checkpoint(self):
        self.calls.append((self.begun, self.done))
        return super().checkpoint() if self.goes_on else None


class WarnedWhileUnpickled:
    def __init__(self, times):
        self.times = times

    def __reduce__(self):
        return _warn, (self.times,)


def _warn(times):
    if restarts() < times:
        send(preempt.Config().signal)
    return {}
