"""What the guard costs while nothing happens: a step, an import, and the start of `preempt run`.

Run `python -m benchmarks.idle`. It exits 1 if a target is missed.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit

from benchmarks._report import Report
from tests.support.processes import free_port

ROUNDS = 15


def rank_main(rank, port, folder, results):
    import torch
    import torch.distributed as dist

    import preempt

    dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    flag, flags = torch.zeros(1), [torch.zeros(1), torch.zeros(1)]
    with preempt.Guard(dir=folder) as guard:
        guard.resume()
        # The peers read the flag back, as Lightning and Megatron do.
        calls = {
            "step": ("guard.step()", 1_000_000),
            "broadcast": ("dist.broadcast(flag, 0); flag.item()", 500),
            "all_gather": ("dist.all_gather(flags, flag); flags[1].item()", 500),
        }
        names = {"guard": guard, "dist": dist, "flag": flag, "flags": flags}
        seconds = {name: [] for name in calls}
        for _ in range(ROUNDS):
            for name, (call, number) in calls.items():
                dist.barrier()
                seconds[name].append(timeit.timeit(call, number=number, globals=names) / number)
    dist.destroy_process_group()
    if rank == 0:
        results.put({name: statistics.median(each) for name, each in seconds.items()})


def start_s(*command):
    """The time until a command prints its first line."""
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        return time.perf_counter() - began


def main():
    import multiprocessing

    import preempt

    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its byte code.
    report, results = Report(), multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        preempt.spawn(rank_main, (free_port(), folder, results), nprocs=2)
    seconds = results.get()
    report.row("idle guard.step()", f"{seconds['step'] * 1e9:.0f} ns")
    for peer, least in (("broadcast", 1000), ("all_gather", 3000)):
        ratio = seconds[peer] / seconds["step"]
        report.row(f"two-rank Gloo {peer}", f"{seconds[peer] * 1e6:.0f} us")
        report.row(f"{peer} / step", f"{ratio:.0f}", ratio >= least, f"at least {least}")
    commands = {
        "python": (sys.executable, "-c", "print()"),
        "import": (sys.executable, "-c", "import preempt; print()"),
        "run": (sys.executable, "-m", "preempt", "run", "--", "echo"),
    }
    rounds = [{name: start_s(*command) for name, command in commands.items()} for _ in range(ROUNDS)]
    ms = {name: 1000 * statistics.median(each[name] for each in rounds) for name in commands}
    report.row("a bare Python", f"{ms['python']:.0f} ms")
    report.row("a Python that imports preempt", f"{ms['import']:.0f} ms", ms["import"] < 50, "under 50 ms")
    report.row("preempt run, until its command runs", f"{ms['run']:.0f} ms", ms["run"] < 100, "under 100 ms")
    report.exit()


if __name__ == "__main__":
    main()
