"""Stops and resumes a run once for each private name of a feature, with that name renamed. Prints JSON."""

import contextlib
import json
import logging
import multiprocessing
import os
import sys

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

import preempt
from preempt._base import private_names
from preempt._torch import private_api
from tests.data.renaming import renamed

FEATURE = sys.argv[1]
LOADERS = ("torch.utils.data", "torchdata")
DISTRIBUTED = ("torch.nn.parallel", "torch._C._distributed_c10d", "torch.distributed.distributed_c10d")
PACKAGES = {
    "LOADER": LOADERS,
    "ITERATOR_CLASS": LOADERS,
    "TORCHDATA": LOADERS,
    "FABRIC": ("lightning.fabric.wrappers",),
    "ACCELERATE": ("accelerate.data_loader",),
    "ACCELERATOR": ("accelerate.accelerator",),
    "FORK_SERVER": ("multiprocessing.forkserver", "multiprocessing.popen_forkserver"),
    "COMPILED_MODULE": ("torch._dynamo.eval_frame",),
    "LOAD_HOOKS": ("torch.nn.modules",),
    "LAYER_VERSIONS": ("torch.nn.modules",),
}.get(FEATURE, DISTRIBUTED)
# Workers are slow to start, so only the names that concern them get any. They do not change the order.
WORKERS = {name: "fork" for name in private_api.LOADER.names if ":" in name}
WORKERS |= dict.fromkeys(private_api.FORK_SERVER.names, "forkserver")


class Numbers(IterableDataset):
    """Holds its position in its state, and starts over when it has run out."""

    at = 0

    def __iter__(self):
        while self.at < 6:
            self.at += 1
            yield self.at
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def make_loader(gone):
    if FEATURE == "TORCHDATA":
        from torchdata.stateful_dataloader import StatefulDataLoader

        return StatefulDataLoader(Numbers(), 2)
    workers = {"num_workers": 1, "multiprocessing_context": WORKERS[gone]} if gone in WORKERS else {}
    loader = DataLoader(range(6), 2, shuffle=True, **workers)
    if FEATURE == "FABRIC":
        from lightning.fabric import Fabric

        return Fabric(accelerator="cpu").setup_dataloaders(loader)
    if FEATURE == "ACCELERATE":
        from accelerate import Accelerator

        return Accelerator(cpu=True).prepare(loader)
    return loader


def make_model():
    model = torch.nn.Linear(1, 2)
    if FEATURE == "COMPILED_MODULE":
        return torch.compile(model, backend="eager"), model
    if dist.is_initialized():
        model = torch.nn.parallel.DistributedDataParallel(model, static_graph=FEATURE == "DDP_STATIC_GRAPH")
    return model, model


def train(folder, gone=None, stop_at=None):
    torch.manual_seed(0)
    (tracked, model), loader, seen, code = make_model(), make_loader(gone), [], 0
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    objects = {"model": tracked, "optimizer": optimizer}
    if FEATURE == "ACCELERATOR":
        from accelerate import Accelerator

        objects = {"accelerator": Accelerator(cpu=True)}
        model, optimizer = objects["accelerator"].prepare(model, optimizer)
    try:
        with preempt.Guard(dir=folder) as guard:
            guard.resume(**objects, seen=preempt.ignore(seen))
            for _ in guard.epochs(2):
                for batch in guard.batches(loader):
                    seen += batch.tolist()
                    optimizer.zero_grad()
                    model(batch.float()[:, None]).square().mean().backward()
                    optimizer.step()
                    if guard.steps + 1 == stop_at:
                        guard.request_stop()
                    guard.step()
    except preempt.Preempted as stop:
        code = stop.code
    weights = [p.to_local() if hasattr(p, "to_local") else p for p in model.parameters()]
    return {"code": code, "seen": seen, "weights": torch.cat([w.flatten() for w in weights]).tolist()}


@contextlib.contextmanager
def without(name):
    with contextlib.ExitStack() as undo:
        for word in name.replace(":", ".").rpartition(".")[2].split("|"):
            undo.enter_context(renamed(word, PACKAGES))
        yield


class Warnings(logging.Handler):
    def emit(self, record):
        warned.append(getattr(record, "missing_name", record.getMessage()))


if __name__ == "__main__":
    if os.environ["WORLD_SIZE"] != "1":
        dist.init_process_group("gloo")
    else:
        for variable in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
            del os.environ[variable]
    multiprocessing.set_forkserver_preload(["torch", "preempt._data.loaders.seeds"])
    logging.getLogger("preempt").addHandler(Warnings(logging.WARNING))
    warned = []
    results = {"whole": train("whole") | {"warned": warned}}
    for number, name in enumerate(getattr(private_api, FEATURE).names):
        warned = []
        private_names._said.clear()
        with without(name):
            results[name] = {
                "attempts": [train(f"run-{number}", name, 4), train(f"run-{number}", name)],
                "warned": warned,
            }
    with open(f"results-{os.environ.get('RANK', 0)}.json", "w") as file:
        json.dump(results, file)
    if dist.is_initialized():
        dist.destroy_process_group()
