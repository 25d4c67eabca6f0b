"""One attempt of a trial: a small training, with tripwires that fire the planned faults."""

import collections
import contextlib
import functools
import importlib
import json
import os
import pathlib
import signal
import subprocess
import threading
import time

import psutil

trial = json.loads(pathlib.Path("trial.json").read_text())
attempt = int(os.environ["CHAOS_ATTEMPT"]) + int(os.environ.get("SLURM_RESTART_COUNT", 0))
visits = collections.Counter()


def hit(plan, phase):
    name = plan["signal"]
    with open(f"hits-{attempt}.log", "a") as log:
        print(phase, name, *plan["ranks"], file=log)
    if name == "scancel":
        subprocess.run(["scancel", os.environ["SLURM_JOB_ID"]], check=True)
    elif name == "preempt":
        nodes = ["-w", os.environ["SLURM_JOB_NODELIST"], "-N", os.environ["SLURM_JOB_NUM_NODES"]]
        outside = {
            key: value
            for key, value in os.environ.items()
            if not key.startswith("SLURM_") or key == "SLURM_CONF"
        }
        command = [
            "sbatch",
            "-Q",
            "-p",
            "high",
            "--exclusive",
            *nodes,
            "-o",
            os.devnull,
            "-D",
            "/",
            "--wrap",
            "true",
        ]
        subprocess.run(command, env=outside, check=True)
    elif phase == "imports":
        for pid in (os.getppid(), *[os.getpid()] * plan["tree"]):
            os.kill(pid, signal.Signals[f"SIG{name}"])
    else:
        victims = []
        for rank in sorted(plan["ranks"], key=lambda rank: rank == me()):  # Ourselves last.
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(int(pathlib.Path(f"pid-{attempt}-{rank}").read_text()))
                victims.append(process)
                if plan["tree"] and name not in ("KILL", "STOP") and (workers := process.children()):
                    # From outside, as Slurm does it: a worker obeys a SIGTERM from its own parent.
                    pids = " ".join(str(worker.pid) for worker in workers)
                    subprocess.run(f"kill -{name} {pids}", shell=True, stderr=subprocess.DEVNULL)
        for victim in victims:
            with contextlib.suppress(psutil.Error):
                victim.send_signal(signal.Signals[f"SIG{name}"])


def reach(phase):
    visits[phase] += 1
    for strike in trial["attempts"][attempt] if attempt < len(trial["attempts"]) else []:
        if (strike["phase"], strike["nth"], strike["by"]) == (phase, visits[phase], me()):
            for plan in strike["hits"]:
                if plan["after_s"]:
                    timer = threading.Timer(plan["after_s"], hit, [plan, phase])
                    timer.daemon = True
                    timer.start()
                else:
                    hit(plan, phase)
    if phase == "forward" and "SLURM_JOB_ID" in os.environ and os.path.exists(f"hits-{attempt}.log"):
        time.sleep(0.3)  # Slurm takes a second to act, in which this tiny job would finish.


def me():
    return int(os.environ.get("RANK", os.environ.get("SLURM_PROCID", 0)))


def tripwire(owner, name, phase, when=lambda *_: True):
    real = getattr(owner, name)

    @functools.wraps(real)
    def tripped(*args, **kwargs):
        if when(*args):
            reach(phase)
        return real(*args, **kwargs)

    setattr(owner, name, tripped)


def trip_inside_preempt():
    """The phases that no public hook shows. These are the only private names that the job patches."""
    from preempt._lifecycle import attempt, finalize
    from preempt.checkpoint import manager

    tripwire(manager.CheckpointManager, "restore", "restore")
    tripwire(finalize, "_requeue_if_decided", "requeue")
    tripwire(attempt.Attempt, "_release", "exit")


def rank_main(rank=None):
    if rank is not None:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    pathlib.Path(f"pid-{attempt}-{me()}").write_text(str(os.getpid()))
    reach("imports")
    import torch

    trip_inside_preempt()
    tripwire(torch.nn.Dropout, "forward", "forward", lambda layer, *_: layer.training)
    tripwire(torch.Tensor, "backward", "collective")
    tripwire(pathlib.Path, "rename", "commit")
    training = importlib.import_module(f"benchmarks.chaos.{trial['flavour']}_training")
    result = training.train(me(), trial["size"], trial["workers"], {**trial["options"], "dir": "run"}, reach)
    pathlib.Path(f"result-{me()}.json").write_text(json.dumps(result))


if __name__ == "__main__":
    if trial["supervised"] and "SLURM_JOB_ID" not in os.environ:
        from preempt.launch.spawn import run_ranks

        run_ranks(rank_main, (), trial["size"], "fork")
    else:
        rank_main()
