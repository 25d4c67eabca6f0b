"""One attempt of a trial: a small training, with tripwires that ask the `Injector` for the planned hits."""

import collections
import contextlib
import functools
import importlib
import json
import os
import pathlib
import resource
import socket
import threading
import time

from benchmarks.chaos import helpers
from benchmarks.chaos.faults import AFTER, BEFORE, FAULTS
from preempt._context import RunContext

trial = json.loads(pathlib.Path("trial.json").read_text())
restarts = int(os.environ.get("SLURM_RESTART_COUNT", RunContext.current().restarts))
attempt = int(os.environ["CHAOS_FIRST_ATTEMPT"]) + restarts
strikes = trial["attempts"][attempt] if attempt < len(trial["attempts"]) else []
visits = collections.Counter()
pauses_s = collections.deque()
"""For the next steps. A signal that is still on its way must not find this tiny training finished."""


def me():
    return int(os.environ.get("RANK", os.environ.get("SLURM_PROCID", 0)))


def ask(**request):
    """Returns once the injector has done it, with whether this start is to be left alone."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.connect(os.environ["CHAOS_INJECTOR"])
        connection.send(json.dumps({"attempt": attempt, "rank": me(), **request}).encode())
        return bool(connection.recv(1))


def fire(hit, phase):
    ask(hit=hit, phase=phase, steps=visits["forward"])
    if hit["name"] == "ECC":
        import torch

        raise torch.AcceleratorError("CUDA error: uncorrectable ECC error encountered")
    if trial["kind"] == "faults" or hit["name"] in ("preemption", "scancel"):
        pauses_s.extend([0.2, 0.5, 1, 2, 3, 3, 3])


def reach(phase):
    visits[phase] += 1
    for strike in strikes:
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


def set_off(strike):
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
    from preempt._lifecycle import attempt, finalize
    from preempt.checkpoint import manager

    tripwire(manager.CheckpointManager, "restore", lambda: reach("restore"))
    tripwire(finalize, "_requeue_if_decided", lambda: reach("requeue"))
    tripwire(attempt.Attempt, "_release", lambda: reach("exit"))


def rank_main(rank=None):
    if rank is not None:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if ask(pid=os.getpid(), slurm_task=os.environ.get("SLURM_TASK_PID")):
        strikes.clear()
    reach("imports")
    import torch

    training = importlib.import_module(f"benchmarks.chaos.{trial['flavour']}_training")
    options = {
        **trial["options"],
        "ignore": "visits,pauses_s,strikes",
        "dir": "disk/run" if trial["disk"] else "run",
    }
    with contextlib.ExitStack() as cleanup:
        use_helpers = helpers.user(trial["helpers"], cleanup)
        trip_inside_preempt()
        tripwire(torch.nn.Dropout, "forward", lambda: begin_a_step(use_helpers), lambda it, *_: it.training)
        tripwire(torch.Tensor, "backward", lambda: reach("collective"))
        tripwire(pathlib.Path, "rename", lambda: reach("commit"))
        result = training.train(me(), trial["size"], trial["workers"], options, reach)
    reach("evaluation")
    pathlib.Path(f"result-{me()}.json").write_text(json.dumps(result))


if __name__ == "__main__":
    if trial["launch"] == "spawn":
        from preempt.launch.spawn import run_ranks

        run_ranks(rank_main, (), trial["size"], "fork")
    else:
        rank_main()
