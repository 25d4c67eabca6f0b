"""What the selftest runs, on this rank's GPU if it has one: `python -m preempt._tools.selftest.script`."""

from __future__ import annotations

import argparse
import os
import platform
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist

import preempt
from preempt._base.launch_context import RunContext
from preempt._tools.demo import train as demo
from preempt._tools.drill import orders
from preempt._tools.drill.trace import TraceWriter
from preempt._tools.selftest.training import RUN, SAVE_EVERY, STEPS

_HOLD_STEP_S = 0.05


def _choose_device(local_rank: int) -> torch.device:
    if not (torch.cuda.is_available() and dist.is_nccl_available()):
        return torch.device("cpu")
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.cuda.set_device(device := torch.device("cuda", local_rank % torch.cuda.device_count()))
    return device


@contextmanager
def _group(rank: int, size: int, local_rank: int, meeting: str, folder: Path) -> Iterator[torch.device]:
    device = _choose_device(local_rank)
    on_gpu = device.type == "cuda"
    TraceWriter(folder).add(
        "rank",
        host=os.environ.get("SLURMD_NODENAME") or socket.gethostname(),
        device=torch.cuda.get_device_name(device) if on_gpu else torch.backends.cpu.get_cpu_capability(),
        backend="nccl" if on_gpu else "gloo",
        size=size,
        versions={
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "cuda": torch.version.cuda if on_gpu else None,
            "nccl": ".".join(map(str, torch.cuda.nccl.version())) if on_gpu else None,
        },
    )
    dist.init_process_group("nccl" if on_gpu else "gloo", init_method=meeting, rank=rank, world_size=size)
    yield device
    dist.destroy_process_group()


def _hold(device: torch.device, mib: int, seconds: float) -> None:
    """Save a state of this size, and then take idle steps, during which the job is cancelled."""
    torch.manual_seed(0)
    state = {"weights": [torch.rand(1 << 18, device=device) for _ in range(mib)]}
    with preempt.Guard(name=RUN) as guard:
        guard.resume(state=state)
        guard.save()
        while guard.steps < seconds / _HOLD_STEP_S:
            dist.all_reduce(torch.ones(1, device=device))
            time.sleep(_HOLD_STEP_S)
            guard.step()


def _run(local_rank: int, args: argparse.Namespace, meeting: str, rank: int | None, size: int) -> None:
    with _group(local_rank if rank is None else rank, size, local_rank, meeting, args.folder) as device:
        if args.mib:
            _hold(device, args.mib, args.hold_s)
        else:
            demo.train(STEPS, device, name=RUN, save_every_steps=SAVE_EVERY)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path, nargs="?", default=os.environ.get(orders.ENV))
    parser.add_argument(
        "--meeting", help="where the tasks of an srun meet. Without it, ranks are started here"
    )
    parser.add_argument("--mib", type=int, default=0)
    parser.add_argument("--hold-s", type=float, default=0.0)
    args = parser.parse_args()
    factory = "" if args.mib else "preempt._tools.drill.probe:make_attempt"
    os.environ.update({orders.ENV: str(args.folder), **RunContext.current().to_env(attempt_factory=factory)})
    if args.meeting:
        local_rank, rank, size = (
            int(os.environ[f"SLURM_{name}"]) for name in ("LOCALID", "PROCID", "NTASKS")
        )
        _run(local_rank, args, args.meeting, rank, size)
        return
    gpus = torch.cuda.device_count()
    size = min(gpus, 2) or 2
    meeting = f"file://{args.folder}/meeting-{os.urandom(4).hex()}"
    demo.start_ranks(_run, (args, meeting, None, size), size, "spawn" if gpus else "fork")


if __name__ == "__main__":
    main()
