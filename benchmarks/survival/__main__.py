"""Print the survival table as Markdown. Exits 1 if preempt does not come through every event."""

import collections
import concurrent.futures
import contextlib
import functools
import importlib.metadata
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import _report
from tests.support.processes import Sandbox, free_port, wait_for
from tests.support.slurm import Cluster, unavailable

LAUNCH = Path(__file__).with_name("launch.py")
CONTENDERS = ("lightning", "lightning-tuned", "submitit", "submitit-tuned", "preempt")
EVENTS = {
    "warning": "Warning to all ranks",
    "one": "Warning to rank 1 only",
    "grace": "Preemption with grace",
    "nograce": "Preemption without grace",
    "scancel": "`scancel`",
    "workers": "Preemption, with DataLoader workers",
    "imports": "Warning during imports",
    "torchrun": "Warning, under `srun torchrun`",
    "hydra": "Warning, Lightning under Hydra's submitit launcher",
}
PATIENCE_S = 90  # Longer than grace, Slurm's 30 s tick and KillWait together.
TORCHRUN = "torchrun --nnodes 2 --node-rank $SLURM_NODEID --master-addr 127.0.0.1 --master-port $MASTER_PORT"


def steps(home):
    """Rank 0's (attempt, step, samples), in order."""
    path = home / "steps-0"
    rows = [list(map(int, line.split())) for line in path.read_text().splitlines()] if path.exists() else []
    return [(attempt, step, tuple(samples)) for attempt, step, *samples in rows]


@functools.cache
def undisturbed(who, workers, through_lightning):
    with tempfile.TemporaryDirectory() as folder:
        env = {
            "CONTENDER": who,
            "WORKERS": workers,
            "SURVIVAL_HOME": folder,
            "THROUGH_LIGHTNING": through_lightning,
        }
        preload = ["lightning"] * bool(through_lightning or who.startswith("lightning"))
        ranks = Sandbox(folder).ranks(LAUNCH, "train", env=env, preload=preload)
        assert ranks.wait(300) == [0, 0], ranks.output
        return (Path(folder) / "weights").read_text(), steps(Path(folder))


def submit(cluster, sandbox, who, event, env):
    partition = "nograce" if event == "nograce" else "main"
    if event == "hydra":
        options = ["hydra/launcher=submitit_slurm", "hydra.launcher.nodes=2", "hydra.launcher.timeout_min=30"]
        options += ["+preempt=default"] * (who == "preempt")
        sandbox.start(sys.executable, LAUNCH, "-m", *options, env={**cluster.env, **env})
        cluster.poll(cluster.unfinished, "Hydra to submit", 120)
    elif who.startswith("submitit"):
        cluster.run(sys.executable, LAUNCH, "submit", partition, env=env)
    else:
        wrapper = "preempt run -- " * (who == "preempt" and event in ("imports", "torchrun"))
        program = TORCHRUN if event == "torchrun" else "python"
        options = ["--nodes=2", "--ntasks-per-node=1", "--open-mode=append", f"--partition={partition}"]
        cluster.sbatch(f"srun {wrapper}bash -c 'exec {program} {LAUNCH} train'\n", options=options, env=env)
    return cluster.job(1)


def run_cell(who, event):
    if who.startswith("submitit") and event in ("torchrun", "hydra"):
        return "n/a"
    with tempfile.TemporaryDirectory() as folder, Cluster(folder, grace_s=15, kill_wait_s=15) as cluster:
        home, sandbox = Path(folder), Sandbox(folder)
        env = {
            "CONTENDER": who,
            "WORKERS": int(event == "workers"),
            "SURVIVAL_HOME": home,
            "MASTER_ADDR": "127.0.0.1",
        }
        env |= {"MASTER_PORT": free_port(), "SLOW_IMPORT": "1" * (event == "imports")}
        job = submit(cluster, sandbox, who, event, env)
        wait_for(
            lambda: len(list(home.glob("ready-*"))) == 2, lambda: f"{who} in {event}:\n{job.output}", 300
        )
        time.sleep(2.5)
        warning = "USR1" if who.startswith("lightning") and event != "hydra" else "USR2"
        if event == "one":
            os.kill(int(wait_for((home / "ready-1").read_text, "a pid")), signal.Signals[f"SIG{warning}"])
        elif event in ("grace", "nograce", "workers"):
            job.preempt()
        elif event == "scancel":
            job.cancel()
        else:
            job.signal(warning)
        time.sleep(1)
        (home / "go").touch()
        with contextlib.suppress(AssertionError):
            cluster.poll(lambda: job.restarts or not cluster.unfinished(), "a reaction", PATIENCE_S)
        if job.restarts or not cluster.unfinished():
            job.wait(300)
            if (home / "weights").exists():
                outcome = judge_finished(home, undisturbed(who, env["WORKERS"], "1" * (event == "hydra")))
            else:
                outcome = judge_unfinished(home, job.state)
        else:
            outcome = "ignored" if time.time() - (home / "steps-0").stat().st_mtime < 10 else "hangs"
        for process in sandbox.survivors():
            with contextlib.suppress(Exception):
                process.kill()
        return outcome


def judge_unfinished(home, state):
    if state != "CANCELLED":
        return f"lost, as {state}"
    if (home / "last.ckpt").exists():
        return "cancelled; periodic checkpoint"
    saved = [*home.glob("*.ckpt"), *home.glob("**/step-*")]
    return "cancelled; saved" if saved else "cancelled; no checkpoint"


def judge_finished(home, calm):
    done = steps(home)
    first = [step for attempt, step, _ in done if attempt == 0]
    again = [step for attempt, step, _ in done if attempt > 0]
    redone = max(first, default=-1) + 1 - again[0] if again else 0
    kept = {step: samples for _, step, samples in done}
    seen, wanted = (
        collections.Counter(i for samples in rows for i in samples)
        for rows in (kept.values(), [s for *_, s in calm[1]])
    )
    parts = ["restarts at step 0" if first and again[:1] == [0] else "resumes" if again else "runs on"]
    if redone > 0 and again[0] > 0:
        parts.append(f"{redone} step{'s' * (redone > 1)} redone")
    if again[:1] != [0] or not first:
        exact = (home / "weights").read_text() == calm[0]
        parts.append("exact" if exact else "other samples" if seen != wanted else "other weights")
    return "; ".join(parts)


def main():
    parser = _report.parser(__doc__)
    parser.add_argument("--events", nargs="+", choices=EVENTS, default=list(EVENTS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--jobs", type=int, default=4, help="clusters at a time")
    args = parser.parse_args()
    if args.tiny:
        args.events, args.contenders, args.jobs = ["scancel"], ["preempt"], 1
    if reason := unavailable():
        parser.error(reason)
    packages = ("torch", "lightning", "submitit", "hydra-core", "hydra-submitit-launcher")
    print(", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages))
    print(f"| Event | {' | '.join(args.contenders)} |\n|---{'|---' * len(args.contenders)}|", flush=True)
    survived = True
    with concurrent.futures.ProcessPoolExecutor(args.jobs, multiprocessing.get_context("fork")) as pool:
        cells = {
            event: {who: pool.submit(run_cell, who, event) for who in args.contenders}
            for event in args.events
        }
        for event, row in cells.items():
            texts = {
                who: f"not measured: {cell.exception()}" if cell.exception() else cell.result()
                for who, cell in row.items()
            }
            print(f"| {EVENTS[event]} | {' | '.join(texts.values())} |", flush=True)
            survived &= texts.get("preempt", "resumes; exact") in ("resumes; exact", "cancelled; saved")
    return int(not survived)


if __name__ == "__main__":
    sys.exit(main())
