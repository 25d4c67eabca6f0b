"""For each case, whether a new DDP model sums its gradients as an old one does. Prints JSON."""

import copy
import json
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel as DDP

from preempt._data.ddp import fix_buckets

dist.init_process_group("gloo")
sent = []


def hook(state, bucket):
    sent.append(bucket.parameters())
    return allreduce_hook(None, bucket)


def build(net, case):
    options = {case: True} if "_" in case else {}
    ddp = DDP(copy.deepcopy(net), bucket_cap_mb=1 if case == "compiled" else 0.005, **options)
    if case == "hook":
        ddp.register_comm_hook(None, hook)
    if case == "builtin hook":
        ddp._register_builtin_comm_hook(dist.BuiltinCommHookType.ALLREDUCE)
    if case == "used before":
        step(ddp, 0, learn=False)
    tracked = {"inner": [ddp.module], "nothing": [], "outer": [nn.ModuleDict({"net": ddp})]}.get(case, [ddp])
    if case == "compiled":
        ddp = torch.compile(ddp, backend="eager")
        tracked = [ddp]
    if case != "unfixed":
        fix_buckets(tracked)
    return ddp


def step(ddp, number, learn=True):
    x = torch.randn(8, 33, generator=torch.Generator().manual_seed(10 * number + dist.get_rank()))
    ddp(x).square().sum().backward()
    grads = torch.cat([p.grad.flatten() for p in ddp.parameters()])
    with torch.no_grad():
        for p in ddp.parameters():
            p -= 0.01 * learn * p.grad
    ddp.zero_grad()
    return grads


results = {}
for case in json.loads(sys.argv[1]):
    torch.manual_seed(0)
    old = build(nn.Sequential(*(nn.Linear(33, 33) for _ in range(4))), case)
    step(old, 0), step(old, 1)
    new = build(old.module, case)
    sent.clear()
    got = [step(new, n) for n in (2, 3)]
    if case == "hook":
        results["overlap"] = len(sent) > 2 and any(p is new.module[-1].weight for p in sent[0])
    results[case] = all(torch.equal(grads, step(old, n)) for n, grads in zip((2, 3), got, strict=True))
    everyone = [torch.empty_like(got[1]) for _ in range(dist.get_world_size())]
    dist.all_gather(everyone, got[1])
    assert all(torch.equal(got[1], theirs) for theirs in everyone), case
print(json.dumps(results))
dist.destroy_process_group()
