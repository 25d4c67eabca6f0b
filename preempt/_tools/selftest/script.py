"""The program that the selftest's jobs run. Each rank uses a GPU if it has one.

    python -m preempt._tools.selftest.script [FOLDER] [--init-method URL] [--mib N] [--hold-s SECONDS]

By default it runs the demo's training with the drill's probe, whose instructions are in FOLDER. With `--mib`
it saves a checkpoint of that size instead, and then waits to be cancelled. Under srun each task is one rank.
Without `--init-method`, the program starts the ranks by itself.
"""

from __future__ import annotations

import argparse
import os
import platform
import socket
import time
from pathlib import Path

import torch
import torch.distributed as dist

import preempt
from preempt._base.launch_context import RunContext
from preempt._tools.demo import train as demo
from preempt._tools.drill import instructions
from preempt._tools.drill.runner import ATTEMPT_FACTORY
from preempt._tools.drill.trace import TraceWriter
from preempt._tools.selftest.training import RUN, SAVE_EVERY_STEPS, STEPS

_IDLE_STEP_S = 0.05
_FLOATS_PER_MIB = 1 << 18


def main() -> None:
    """Set up the probe, and run one rank or start all of them."""
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path, nargs="?", default=os.environ.get(instructions.FOLDER_VARIABLE))
    parser.add_argument("--init-method", help="the address at which the tasks of an srun meet")
    parser.add_argument("--mib", type=int, default=0)
    parser.add_argument("--hold-s", type=float, default=0.0)
    args = parser.parse_args()

    # The timed save runs without the probe, which would hash the large state at every step.
    factory = "" if args.mib else ATTEMPT_FACTORY
    os.environ[instructions.FOLDER_VARIABLE] = str(args.folder)
    os.environ.update(RunContext.current().to_env(attempt_factory=factory))

    if args.init_method:
        local_rank = int(os.environ["SLURM_LOCALID"])
        rank = int(os.environ["SLURM_PROCID"])
        size = int(os.environ["SLURM_NTASKS"])
        _run_rank(args, args.init_method, rank, size, local_rank)
    else:
        _start_ranks_here(args)


def _start_ranks_here(args: argparse.Namespace) -> None:
    """Start two ranks on this machine, or only one if it has exactly one GPU."""
    gpus = torch.cuda.device_count()
    size = 1 if gpus == 1 else 2
    init_method = f"file://{args.folder}/meeting-{os.urandom(4).hex()}"
    start_method = "spawn" if gpus else "fork"  # CUDA does not work reliably in a forked process.
    demo.start_ranks(_run_local_rank, (args, init_method, size), size, start_method)


def _run_local_rank(rank: int, args: argparse.Namespace, init_method: str, size: int) -> None:
    _run_rank(args, init_method, rank, size, local_rank=rank)


def _run_rank(args: argparse.Namespace, init_method: str, rank: int, size: int, local_rank: int) -> None:
    """Join the process group, and then train, or else save and wait."""
    device = _choose_device(local_rank)
    backend = "nccl" if device.type == "cuda" else "gloo"
    # This comes before the ranks meet, so that the checks can tell which ranks could write to the folder.
    _trace_rank(args.folder, device, backend, size)
    dist.init_process_group(backend, init_method=init_method, rank=rank, world_size=size)
    if args.mib:
        _save_and_wait(device, args.mib, args.hold_s)
    else:
        demo.train(STEPS, device, name=RUN, save_every_steps=SAVE_EVERY_STEPS)
    dist.destroy_process_group()


def _choose_device(local_rank: int) -> torch.device:
    """Return this rank's device. On a GPU, also ask for deterministic kernels, so that runs can be equal."""
    has_nccl = torch.cuda.is_available() and dist.is_nccl_available()
    if not has_nccl:
        return torch.device("cpu")
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)
    # Slurm may show each task only its own GPU.
    device = torch.device("cuda", local_rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def _trace_rank(folder: Path, device: torch.device, backend: str, size: int) -> None:
    """Write this rank's host, hardware and versions to the trace."""
    versions = {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": None,
        "nccl": None,
    }
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
        versions["cuda"] = torch.version.cuda
        versions["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    else:
        hardware = torch.backends.cpu.get_cpu_capability()  # Such as AVX2. It decides which kernels run.
    host = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
    TraceWriter(folder).add("rank", host=host, device=hardware, backend=backend, size=size, versions=versions)


def _save_and_wait(device: torch.device, mib: int, seconds: float) -> None:
    """Save a state of this size, and then take idle steps, during which the job is cancelled."""
    torch.manual_seed(0)
    state = {"weights": [torch.rand(_FLOATS_PER_MIB, device=device) for _ in range(mib)]}
    with preempt.Guard(name=RUN) as guard:
        guard.resume(state=state)
        guard.save()
        while guard.steps < seconds / _IDLE_STEP_S:
            dist.all_reduce(torch.ones(1, device=device))  # It keeps the ranks in step, as training does.
            time.sleep(_IDLE_STEP_S)
            guard.step()


if __name__ == "__main__":
    main()
