"""The 8-bit optimizers of torchao and bitsandbytes, and DeepSpeed's engine, through a guard.

The argument names the package, or is "decoupled" for DeepSpeed with that writer.
"""

import functools
import importlib
import os
import sys

import torch
from torch import nn

import preempt
from tests.checkpoint.jobs.common import RANK, SIZE, main

os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK=str(RANK), LOCAL_SIZE=str(SIZE))
os.environ.update(CROSS_RANK="0", CROSS_SIZE="1")


def layers():
    return nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256))


def loss_of(model, number):
    data = torch.randn(4, 256, generator=torch.Generator().manual_seed(10 * number + RANK))
    return model(data.to(next(model.parameters()).dtype)).float().square().mean()


def eight_bit(sharding):
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

    AdamW8bit = importlib.import_module(f"{sys.argv[1]}.optim").AdamW8bit
    torch.compiler.set_stance("force_eager")
    model = layers()
    if sharding == "fsdp1":
        model = FullyShardedDataParallel(model, device_id=torch.device("cpu"))
    elif sharding == "fsdp2":
        fully_shard(model)
    optimizer = AdamW8bit(model.parameters(), 0.01)

    def step(number):
        optimizer.zero_grad()
        (loss := loss_of(model, number)).backward()
        optimizer.step()
        return loss.item()

    return {"model": model, "optimizer": optimizer}, step


def zero(stage, **options):
    import deepspeed

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # It would need a compiler.
    model = layers()
    config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": stage}}
    engine, optimizer, *_ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.AdamW(model.parameters()),
        config={**config, "bf16": {"enabled": True}, **options},
    )

    def step(number):
        engine.backward(loss := loss_of(engine, number))
        engine.step()
        return loss.item()

    return {"engine": engine, **({"optimizer": optimizer} if stage == 2 else {})}, step


def zero_with_a_decoupled_writer(stage):
    os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"  # Without it, that writer cannot load its own files.
    return zero(stage, checkpoint={"writer": {"type": "python", "decoupled": True}})


def resumes_exactly(build, how):
    losses = []
    for seed in (0, 1):
        torch.manual_seed(seed)
        objects, step = build(how)
        with preempt.Guard(dir=f"run-{how}", name="run", on_change="continue") as guard:
            guard.resume(**objects)
            while guard.steps < 3:
                step(guard.steps)
                guard.step()
        losses.append([step(number) for number in range(3, 6)])
        if build is zero_with_a_decoupled_writer:
            objects["engine"].checkpoint_engine.cleanup()  # The job would wait for the writer's process.
    assert losses[0] == losses[1], how


WAYS = {
    "torchao": (eight_bit, ("experts", "fsdp1", "fsdp2")),
    "bitsandbytes": (eight_bit, ("experts",)),
    "deepspeed": (zero, (0, 2, 3)),
    "decoupled": (zero_with_a_decoupled_writer, (3,)),
}
if __name__ == "__main__":  # The decoupled writer is a new process, which imports this file.
    build, ways = WAYS[sys.argv[1]]
    main(*(functools.partial(resumes_exactly, build, how) for how in ways))
