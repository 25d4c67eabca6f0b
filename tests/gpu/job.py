"""A training on CUDA and NCCL that never calls `set_device`. Its argument is a scenario.

With `JOB_DEVICE=cpu` it runs on Gloo, so that the tests themselves can be tested without a GPU.
"""

import contextlib
import hashlib
import json
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType, fully_shard

import preempt
from tests.support.events import Rank, decode

spec, rank, size = decode(), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
me, on_gpu = Rank(spec, rank, size), os.environ.get("JOB_DEVICE", "cuda") == "cuda"
device = torch.device("cuda", rank % torch.cuda.device_count()) if on_gpu else torch.device("cpu")
if on_gpu and torch.cuda.device_count() < size:
    # NCCL lets ranks share a card only if it takes them for different hosts.
    os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
torch.use_deterministic_algorithms(True)


def wrap(model, how):
    if how == "fsdp2":
        return fully_shard(model, mesh=init_device_mesh(device.type, (size,)))
    if how in ("FULL", "SHARDED"):
        model = FullyShardedDataParallel(model, device_id=device)
        FullyShardedDataParallel.set_state_dict_type(model, StateDictType[f"{how}_STATE_DICT"])
        return model
    return nn.parallel.DistributedDataParallel(model) if size > 1 else model


def train(guard):
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(64, 2048), nn.Dropout(0.2), nn.Linear(2048, 2048), nn.Linear(2048, 1))
    model, graphed = wrap(layers.to(device), spec.get("wrap")), on_gpu and spec.get("graph")
    lr = torch.tensor(1e-3, device=device)
    optimizer = torch.optim.AdamW(model.parameters(), lr, capturable=on_gpu, foreach=False)
    scaler, losses = torch.amp.GradScaler(device.type, enabled=bool(spec.get("amp"))), {"all": []}
    average, total = torch.zeros(100_000, device=device), 0  # These two and the scaler are not listed.
    guard.resume(model=model, optimizer=optimizer, losses=preempt.per_rank(losses))
    torch.manual_seed(rank) if not guard.steps else None
    graph = None
    while guard.steps < 8:
        me.reach(guard.steps + 1, together=True)
        optimizer.zero_grad(set_to_none=False)
        with torch.autocast(device.type, enabled=scaler.is_enabled()):
            loss = model(torch.randn(16, 64, device=device)).float().square().mean()
        scaler.scale(loss).backward()
        if graphed and optimizer.state:  # The graph reads `lr` where it was when the graph was captured.
            if graph is None:
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                    optimizer.step()
            graph.replay()
        else:
            scaler.step(optimizer)
            scaler.update()
        lr.mul_(0.9)
        average.data.lerp_(loss.detach(), 0.5)
        total = total + loss.detach()
        losses["all"].append(loss.item())
        guard.step()
    weights = (getattr(each, "to_local", each.detach)().detach().cpu() for each in model.parameters())
    return {
        **losses,
        "unlisted": [average.sum().item(), total.item(), str(total.device)],
        "weights": hashlib.sha256(b"".join(each.numpy().tobytes() for each in weights)).hexdigest(),
    }


if __name__ == "__main__":
    dist.init_process_group("nccl" if on_gpu else "gloo")
    try:
        with preempt.Guard(**spec.get("options", {})) as me.guard:
            Path(f"result-{rank}.json").write_text(json.dumps(train(me.guard)))
    finally:
        with contextlib.suppress(RuntimeError):
            dist.destroy_process_group()
