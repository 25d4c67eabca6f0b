"""The chaos job for cold starts. It does without DDP and `torch.optim`, which double the cost of one."""

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

import preempt
from benchmarks.chaos.plain_training import EPOCHS, Noisy, digest, seed


def train(rank, size, workers, options, reach):
    dist.init_process_group("gloo", rank=rank, world_size=size)
    guard = preempt.Guard(**options)
    reach("preparation")
    dist.barrier()
    with guard:
        seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Dropout(0.2), torch.nn.Linear(16, 1))
        seed(rank)
        data = Noisy(16 * size)
        loader = DataLoader(data, batch_size=4, sampler=DistributedSampler(data), num_workers=workers)
        seen = {"samples": []}
        guard.on_checkpoint(lambda _folder: reach("save"))
        guard.resume(model=model, seen=preempt.per_rank(seen))
        reach("resumed", dir=str(guard.dir), step=guard.steps)
        for _ in guard.epochs(EPOCHS):
            for x, indices in guard.batches(loader):
                model.zero_grad()
                (model(x.float()) - indices[:, None] / 50).square().mean().backward()
                for parameter in model.parameters():
                    dist.all_reduce(parameter.grad)
                    parameter.data -= 0.01 * parameter.grad
                seen["samples"] += indices.tolist()
                guard.step()
            reach("validation")
    dist.destroy_process_group()
    return {"weights": digest(model), "steps": guard.steps, **seen}
