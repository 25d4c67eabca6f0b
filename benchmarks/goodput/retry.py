"""The time from a rank's death to the job's next step, as a multiple of the command's cold start."""

import statistics
import tempfile
import time
from pathlib import Path

from tests.job.slurm.batch import submit
from tests.support.events import at, awaits_save, signals
from tests.support.jobs import recorded
from tests.support.slurm import Cluster

TORCHRUN = "torchrun --nnodes 2 --node-rank $SLURM_NODEID --master-addr 127.0.0.1 --master-port $MASTER_PORT"
COMMANDS = {"srun": 'python "$@"', "torchrun": f"""bash -c 'exec {TORCHRUN} "$@"' bash "$@" """}


def note(name):
    def write(_me):
        with Path(name).open("a") as file:
            print(time.time(), file=file)

    return write


def run(report, args):
    kills = 1 if args.tiny else 3
    for name, command in list(COMMANDS.items())[: 1 if args.tiny else 2]:
        events = []
        for n in range(kills + 1):
            events += [at(2 * n + 1, note("steps"), rank=1, attempt=n)]
            events += [
                at(2 * n + 3, awaits_save(2 * n + 2), note("kills"), signals("KILL"), rank=1, attempt=n)
            ] * (n < kills)
        with tempfile.TemporaryDirectory() as folder, Cluster(folder) as cluster:
            line = f"srun preempt run --retry {kills} -- {command}"
            job = submit(cluster, *events, line=line, options={"save_every_steps": 2})
            assert (job.wait(600), job.restarts) == ("COMPLETED", 0), job.output
            steps, deaths = (
                [*map(float, Path(folder, each).read_text().split())] for each in ("steps", "kills")
            )
            launches = recorded(folder, "start", "launched_at")
        cold_s = statistics.median(step - launch for step, launch in zip(steps, launches, strict=True))
        again_s = statistics.median(step - death for step, death in zip(steps[1:], deaths, strict=True))
        label = f"Under {name}: {again_s:.1f} s from a kill to a step, {cold_s:.1f} s cold"
        report.row(label, f"{again_s / cold_s:.2f}", again_s <= 1.5 * cold_s, "at most 1.5")
