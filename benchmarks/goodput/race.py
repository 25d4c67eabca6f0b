"""One schedule of faults for each contender. A second here stands for `--scale` seconds on a cluster."""

import concurrent.futures
import json
import multiprocessing
import random
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.survival.__main__ import LAUNCH
from tests.support.internals import waits_env
from tests.support.processes import free_port
from tests.support.slurm import Cluster

EPOCHS, STEPS_AN_EPOCH, STEP_S = 30, 32, 5.0  # Eighty minutes on a cluster.
FAULTS = ("warning", "preemption", "preemption", "kill", "kill", "hang")
PEERS = ("lightning-tuned", "submitit-tuned")


def schedule(seed, faults, steps):
    """By the step in which it comes. Each has a stretch of the run to itself."""
    draw, room = random.Random(seed), steps // len(faults)
    order = draw.sample(faults, len(faults))
    return {n * room + draw.randrange(room // 4, room - 4): fault for n, fault in enumerate(order)}


def submit(cluster, who, env):
    if who.startswith("submitit"):
        cluster.run(sys.executable, LAUNCH, "submit", "nograce", env=env)
        return cluster.job(max(int(row.JobArrayID) for row in cluster.rows()))
    line = "srun preempt run --retry 3 -- python" if who == "preempt" else "srun --kill-on-bad-exit python"
    options = ["--nodes=2", "--ntasks-per-node=1", "--open-mode=append", "--partition=nograce"]
    return cluster.sbatch(f"{line} {LAUNCH} train\n", options=options, env=env)


def race(who, plan, scale):
    """The seconds on nodes and in the queue. A job that is lost is submitted again at once."""
    with tempfile.TemporaryDirectory() as folder, Cluster(folder, kill_wait_s=5) as cluster:
        home, spent, pending = Path(folder), {True: 0.0, False: 0.0}, dict(plan["faults"])
        env = {
            "CONTENDER": who,
            "SURVIVAL_HOME": home,
            "GOODPUT": json.dumps(plan),
            "MASTER_ADDR": "127.0.0.1",
        }
        env |= {"MASTER_PORT": free_port(), "PREEMPT_DIR": home / "run", **waits_env(save_gap_s=60 / scale)}
        job, before = submit(cluster, who, env), time.monotonic()
        while not (home / "weights").exists():
            assert sum(spent.values()) < 30000 / scale, job.output
            time.sleep(0.2)
            state, now = job.state, time.monotonic()
            spent[state != "PENDING"], before = spent[state != "PENDING"] + now - before, now
            for step in [step for step in pending if (home / f"fault-{step}-1").exists()]:
                if (fault := pending.pop(step)) == "warning":
                    job.signal("USR1" if who.startswith("lightning") else "USR2")
                elif fault == "preemption":
                    cluster.take_nodes(cluster.rows("-j", job.id)[0].NodeList)
            if state not in ("PENDING", "RUNNING", "COMPLETING") and not (home / "weights").exists():
                job, before = submit(cluster, who, env), time.monotonic()
        assert not pending, pending
        return spent[True], spent[False]


def run(report, args):
    epochs, faults, contenders = (
        (1, ["kill"], ["preempt"]) if args.tiny else (EPOCHS, FAULTS, [*PEERS, "preempt"])
    )
    args.scale = 20 if args.tiny else args.scale
    steps, step_s = epochs * STEPS_AN_EPOCH, 0.02 if args.tiny else STEP_S / args.scale
    plan = {"epochs": epochs, "step_s": step_s, "faults": schedule(args.seed, faults, steps)}
    plan |= {
        "save_every": round(60 * args.peer_save_min / args.scale / step_s),
        "timeout_s": 600 / args.scale,
    }
    print(f"{steps} steps of {step_s} s, at 1:{args.scale:g}; faults by step: {plan['faults']}")
    with concurrent.futures.ProcessPoolExecutor(3, multiprocessing.get_context("fork")) as pool:
        times = dict(zip(contenders, pool.map(race, contenders, [plan] * 3, [args.scale] * 3), strict=False))
    lost = {who: on_nodes - steps * step_s for who, (on_nodes, _) in times.items()}
    for who, (on_nodes, queued) in times.items():
        report.row(f"{who}: lost of {on_nodes:.0f} s on nodes; {queued:.0f} s queued", f"{lost[who]:.1f} s")
    if not args.tiny:
        ratio = lost["preempt"] / min(map(lost.get, PEERS))
        report.row("Lost time, to the better peer's", f"{ratio:.2f}", ratio <= 1 / 3, "at most 0.33")
