"""DDP through submitit, with a result that waits out any requeues: python slurm_examples/submitit_train.py"""

import argparse
import os
import time

import submitit

import preempt
from preempt.integrations.submitit import attach


def train(steps, pause):
    import torch
    import torch.distributed as dist
    from torch import nn

    env = submitit.JobEnvironment()
    os.environ.setdefault("MASTER_ADDR", env.hostnames[0])
    os.environ.setdefault("MASTER_PORT", str(20000 + int(env.raw_job_id) % 10000))
    dist.init_process_group("gloo", rank=env.global_rank, world_size=env.num_tasks)

    torch.manual_seed(env.global_rank)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    with preempt.Guard() as guard:  # It inherits the options given to attach().
        guard.resume(model=model, optimizer=optimizer)
        while guard.steps < steps:
            x = torch.rand(32, 1) * 6 - 3
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(x), x.sin())
            loss.backward()
            optimizer.step()
            if guard.steps % 20 == 0:
                print(f"step {guard.steps}: loss {loss.item():.4f}", flush=True)
            time.sleep(pause)
            guard.step()
    dist.destroy_process_group()
    return {"steps": guard.steps, "restarts": guard.restarts}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--pause", type=float, default=0.01, help="seconds added to each step")
    args = parser.parse_args()

    executor = attach(submitit.AutoExecutor("submitit-logs"), signal="USR1", lead_s=60)
    executor.update_parameters(name="regression", timeout_min=30, tasks_per_node=2)
    job = executor.submit(train, args.steps, args.pause)
    print(f"submitted job {job.job_id}", flush=True)
    print(job.results()[0])
