"""A Slurm job of real ranks that warns itself once, for `scale` to count its calls."""

import os
import signal

import torch
import torch.distributed as dist

import preempt

if __name__ == "__main__":
    rank, size = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"])
    dist.init_process_group("gloo", rank=rank, world_size=size)
    with preempt.Guard() as guard:
        guard.resume()
        while guard.steps < 4:
            if guard.steps == 1 and not guard.restarts:
                signal.raise_signal(signal.SIGUSR2)
            dist.all_reduce(torch.zeros(1))
            guard.step()
    dist.destroy_process_group()
