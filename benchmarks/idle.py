"""What the guard costs while nothing happens: a step, an import, and the start of `preempt run`.

Run `python -m benchmarks.idle`. It exits 1 if a target is missed.
"""

import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit

import torch
import torch.distributed as dist

import preempt
from benchmarks._report import Report, parser
from tests.support.processes import free_port


def rank_main(rank, port, folder, rounds, repeats, results):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    flag, flags = torch.zeros(1), [torch.zeros(1), torch.zeros(1)]
    with preempt.Guard(dir=folder) as guard:
        guard.resume()
        # The peers read the flag back, as Lightning and Megatron do.
        calls = {
            "step": ("guard.step()", 2000 * repeats),
            "broadcast": ("dist.broadcast(flag, 0); flag.item()", repeats),
            "all_gather": ("dist.all_gather(flags, flag); flags[1].item()", repeats),
        }
        names = {"guard": guard, "dist": dist, "flag": flag, "flags": flags}
        seconds = {name: [] for name in calls}
        for _ in range(rounds):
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
        assert child.stdout.readline(), f"{command} printed nothing"
        return time.perf_counter() - began


def main():
    tiny = parser(__doc__).parse_args().tiny
    rounds, repeats = (1, 5) if tiny else (15, 500)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its byte code.
    context = multiprocessing.get_context("fork")
    report, results = Report(tiny), context.SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        arguments = free_port(), folder, rounds, repeats, results
        torch.multiprocessing.start_processes(rank_main, arguments, nprocs=2, start_method="fork")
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
    starts = [{name: start_s(*command) for name, command in commands.items()} for _ in range(rounds)]
    ms = {name: 1000 * statistics.median(each[name] for each in starts) for name in commands}
    report.row("a bare Python", f"{ms['python']:.0f} ms")
    report.row("a Python that imports preempt", f"{ms['import']:.0f} ms", ms["import"] < 50, "under 50 ms")
    report.row("preempt run, until its command runs", f"{ms['run']:.0f} ms", ms["run"] < 100, "under 100 ms")
    report.exit()


if __name__ == "__main__":
    main()
