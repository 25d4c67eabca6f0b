"""One attempt of a trial: a small training, with tripwires that ask the `Injector` for the planned hits."""

import collections
import contextlib
import functools
import importlib
import json
import os
import pathlib
import resource
import subprocess
import threading
import time

from benchmarks.chaos import helpers, wire
from benchmarks.chaos.faults import AFTER, BEFORE, FAULTS

trial = json.loads(pathlib.Path("trial.json").read_text())
visits = collections.Counter()
pauses_s = collections.deque()
"""For the next steps. A signal that is still on its way must not find this tiny training finished."""


def me():
    return int(os.environ.get("RANK", os.environ.get("SLURM_PROCID", 0)))


def my_fold():
    return int(os.environ.get("CHAOS_FOLD", 0))


@functools.cache
def orders():
    """The number of this attempt and its strikes, which the injector gives to a rank that has just begun."""
    task = os.environ.get("CHAOS_TASK_PID") or os.environ.get("SLURM_TASK_PID")
    return wire.ask(rank=me(), fold=my_fold(), pid=os.getpid(), slurm_task=task)


def ask(**request):
    wire.ask(attempt=orders()["attempt"], rank=me(), **request)


def fire(hit, phase):
    ask(hit=hit, phase=phase, steps=visits["forward"])
    if hit["name"] == "ECC":
        import torch

        raise torch.AcceleratorError("CUDA error: uncorrectable ECC error encountered")
    if trial["kind"] == "faults" or hit["name"] in ("preemption", "scancel"):
        pauses_s.extend([0.2, 0.5, 1, 2, 3, 3, 3])


def reach(phase, **facts):
    """A combined trial passes any `facts` on to the oracle."""
    if facts and trial["features"]:
        ask(news=phase, **facts)
    visits[phase] += 1
    attempt = orders()["attempt"]
    for strike in orders()["strikes"]:
        if (strike["phase"], strike["nth"]) != (phase, visits[phase]):
            continue
        if phase in BEFORE + AFTER:  # No collective keeps the ranks together here.
            pathlib.Path(f"ready-{attempt}-{me()}").touch()
            while (
                strike["by"] == me() and len(list(pathlib.Path().glob(f"ready-{attempt}-*"))) < trial["size"]
            ):
                time.sleep(0.02)
        if strike["by"] == me():
            set_off(strike)


def submit(child):
    """Submit a job with this rank's environment. Unless it starts late, wait until it is in its guard."""
    files = pathlib.Path(f"child-{child['fold']}").absolute()
    folder = "off-the-disk" if trial["disk"] else "."  # The disk's faults are for the parent alone.
    command = ["sbatch", "--parsable", files.with_suffix(".sbatch")]
    files.with_suffix(".id").write_bytes(subprocess.check_output(command, cwd=folder))
    deadline = time.monotonic() + (0 if child["starts_late"] else 45)
    while time.monotonic() < deadline and not files.with_suffix(".run").exists():
        time.sleep(0.1)


def set_off(strike):
    if "child" in strike:
        submit(strike["child"])
    for hit in strike["hits"]:
        if hit["after_s"]:
            timer = threading.Timer(hit["after_s"], fire, [hit, strike["phase"]])
            timer.daemon = True
            timer.start()
        else:
            fire(hit, strike["phase"])
    while "fault" in strike and FAULTS[strike["fault"]].endless:
        time.sleep(1)


def begin_a_step(use_helpers):
    reach("forward")
    if trial["disk"]:
        pathlib.Path(f"disk/data-{me()}").read_bytes()
    use_helpers(lambda: reach("helpers"))
    if pauses_s:
        time.sleep(pauses_s.popleft())
    time.sleep(orders().get("step_s", 0))


def tripwire(owner, name, action, when=lambda *_: True):
    real = getattr(owner, name)

    @functools.wraps(real)
    def tripped(*args, **kwargs):
        if when(*args):
            action()
        return real(*args, **kwargs)

    setattr(owner, name, tripped)


def trip_inside_preempt():
    """The phases that no public hook shows. These are the only private names that the job patches."""
    from preempt._checkpoint import manager
    from preempt._job.ending import finalize
    from preempt._training import attempt

    tripwire(manager.CheckpointManager, "restore", lambda: reach("restore"))
    tripwire(finalize, "requeue_if_decided", lambda: reach("requeue"))
    tripwire(attempt.Attempt, "_release", lambda: reach("exit"))


def rank_main(rank=None):
    if rank is not None:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    reach("imports")
    import torch

    training = importlib.import_module(f"benchmarks.chaos.{trial['flavour']}_training")
    options = {**trial["options"], "ignore": "visits,pauses_s"}
    if not trial["features"]:  # A combined trial has its runs in their default folders.
        options["dir"] = "disk/run" if trial["disk"] else "run"
    with contextlib.ExitStack() as cleanup:
        use_helpers = helpers.user(trial["helpers"], cleanup)
        trip_inside_preempt()
        tripwire(torch.nn.Dropout, "forward", lambda: begin_a_step(use_helpers), lambda it, *_: it.training)
        tripwire(torch.Tensor, "backward", lambda: reach("collective"))
        tripwire(pathlib.Path, "rename", lambda: reach("commit"))
        result = training.train(me(), trial["size"], trial["workers"], options, reach)
    reach("evaluation")
    pathlib.Path(f"result-{my_fold()}-{me()}.json").write_text(json.dumps(result))
    reach("trained", steps=visits["forward"])


if __name__ == "__main__":
    if trial["launch"] == "spawn":
        from preempt._training.spawn import run_ranks

        run_ranks(rank_main, (), trial["size"], "fork")
    else:
        rank_main()
