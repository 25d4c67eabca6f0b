"""Measures a job's saves and its restart, and works out what one unwarned kill every two hours loses."""

import statistics
import sys
import tempfile
import time

from preempt._training.save_schedule import interval_s
from preempt.config import Config
from tests.support.jobs import recorded
from tests.support.processes import Sandbox

BETWEEN_KILLS_S = 7200


def train(size, saves):
    import torch

    import preempt

    model = torch.nn.ParameterList(torch.ones(1 << 18) for _ in range(size >> 20))
    x = torch.randn(512, 512)
    # The interval is set only so that the figures come sooner. The costs are measured all the same.
    with preempt.Guard(dir="run", save_every_s=3 if size > 1 << 28 else 0.3) as guard:
        guard.resume(model=model)
        print(f"ready at {time.time()}", flush=True)
        while len(recorded("run", "save")) < saves:
            for _ in range(20):
                x @ x
            guard.step()


def run(report, args):
    size = 1 << (22 if args.tiny else 30)
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(2):  # The second finds its saves made, and only resumes.
            began, job = (
                time.time(),
                Sandbox(folder).start(sys.executable, __file__, size, 2 if args.tiny else 6),
            )
            assert job.wait(600) == 0, job.output
        restart_s = float(job.output.rpartition("ready at ")[2].split()[0]) - began
        saves = [each for each in recorded(folder, "save") if each["cost_s"] is not None]
    cost_s = saves[-1]["cost_s"]
    write_s = statistics.median(each["seconds"] for each in saves)
    report.row(f"A save of {size >> 20} MiB takes {write_s:.1f} s; its cost to training", f"{cost_s:.2f} s")
    report.row("A cold start with its resume", f"{restart_s:.1f} s")
    defaults = Config()
    adapted_s = interval_s(defaults.save_overhead, cost_s, write_s, defaults.save_every_s)
    for name, gap_s in (("save_overhead=off", defaults.save_every_s), ("Defaults", adapted_s)):
        period_s = gap_s + write_s
        # A kill loses half a period on average, and the time in which the last save was not yet committed.
        loss = 100 * (cost_s / period_s + (period_s / 2 + write_s + restart_s) / BETWEEN_KILLS_S)
        target = (loss < 1, "under 1") if name == "Defaults" else ()
        report.row(f"{name}: a save after {gap_s:.0f} s; the loss in percent", f"{loss:.2f}", *target)


if __name__ == "__main__":
    train(*map(int, sys.argv[1:]))
