"""Saving and loading, each as a ratio to a peer measured in the same run.

    python -m benchmarks.checkpoints --size 1GiB

The state is a model with its Adam moments. All probes take turns, round after round, and each ratio is of
their medians. Exits 1 if a target is missed. To add a row, write a `@probe` and add a `Row` that names it.

The rows for four ranks have the same state on each, as under DDP, so that three of them only compare it.
Their time is the slowest rank's. The peer of their stall is a `clone()` on each, as they may share cores.
"""

import contextlib
import ctypes
import functools
import logging
import multiprocessing
import os
import re
import shutil
import socket
import statistics
import tempfile
import time
import warnings
from dataclasses import dataclass
from pathlib import Path

import lightning
import torch
import torch.distributed as dist

from benchmarks._report import Report, parser
from benchmarks._sizes import TINY_SIZE, WIDTH, add_options, layers_for
from preempt._base.log import size_text
from preempt._checkpoint.disk.files import write_file
from preempt._checkpoint.encoding import tree
from preempt._checkpoint.manager import CheckpointManager
from preempt._checkpoint.tracking.tracked import Tracked
from preempt._ranks import store
from preempt._ranks.event_log import EventLog
from preempt._ranks.peers import Alone, StorePeers

RANKS = 4


@dataclass(frozen=True)
class Row:
    title: str
    ours: str
    peer: str
    at_most: float | None  # None for a row that only informs.
    unit: str = "s"


ROWS = [
    Row("Save", "save", "raw_write", 1.2),
    Row("Save", "save", "lightning_save", 1 / 1.5),
    Row("Save of a hook's file", "hook_save", "raw_write", 1.2),
    Row("Save, then prune", "save_and_prune", "raw_write", None),
    Row("Peak extra memory", "save_memory", "state_size", 0.1, unit="B"),
    Row("Background stall, first", "first_stall", "clone", 1.5),
    Row("Background stall, later", "later_stall", "clone", 1.5),
    Row("Background stall, later", "later_stall", "copy_in_place", None),
    Row("Verified load", "load", "torch_load", 1.5),
    Row("Four ranks: save", "ranks_save", "raw_write", 1.2),
    Row("Four ranks: first stall", "ranks_first_stall", "ranks_clone", 1.5),
    Row("Four ranks: later stall", "ranks_later_stall", "ranks_clone", 1.5),
    Row("Four ranks: later stall", "ranks_later_stall", "clone", None),
]

PROBES = {}


def probe(function):
    """Register `function(job, folder)`, which gets an empty folder and returns seconds or bytes."""
    PROBES[function.__name__] = function
    return function


class Model(lightning.LightningModule):
    def __init__(self, size):
        super().__init__()
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(layers_for(size))))

    def training_step(self, batch, index):
        return sum(layer(batch).square().mean() for layer in self.layers)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


class Job:
    """A model that Lightning has trained for one step."""

    def __init__(self, size, folder):
        self.model = Model(size)
        self.trainer = lightning.Trainer(
            accelerator="cpu",
            devices=1,
            max_steps=1,
            barebones=True,
            default_root_dir=folder,
            plugins=[lightning.fabric.plugins.environments.LightningEnvironment()],
        )
        self.trainer.fit(self.model, torch.utils.data.DataLoader(torch.randn(2, WIDTH), batch_size=2))
        self.model.zero_grad()
        self.tracked = Tracked({"model": self.model, "optimizer": self.trainer.optimizers[0]})

    @property
    def tensors(self):
        return list(tree.find(self.tracked.local_state(), torch.is_tensor).values())

    def save(self, manager, step=1):
        manager.save(self.tracked, step=step, info={}, private=None, hooks=())

    def stall(self, manager, step):
        began = time.perf_counter()
        future = manager.save_in_background(self.tracked, step=step, info={}, private=None, hooks=())
        seconds = time.perf_counter() - began
        future.result()
        return seconds


def release_freed_memory():
    """Or malloc would serve some probes from pages that earlier ones left mapped, and hide their cost."""
    ctypes.CDLL(None).malloc_trim(0)


def timed(function, *args, **kwargs):
    release_freed_memory()
    began = time.perf_counter()
    result = function(*args, **kwargs)
    seconds = time.perf_counter() - began
    del result  # Only now: freeing a copy is no part of making it.
    return seconds


def manager_in(folder, peers=None):
    return CheckpointManager(folder, peers or Alone(), keep=1)


@probe
def raw_write(job, folder):
    def write(tensors):
        with (folder / "raw").open("wb") as file:
            for tensor in tensors:
                file.write(tensor.numpy())
            file.flush()
            os.fsync(file.fileno())

    return timed(write, job.tensors)


@probe
def save(job, folder):
    return timed(job.save, manager_in(folder))


@probe
def lightning_save(job, folder):
    """As it comes: with no fsync and no checksum that is ever checked."""
    return timed(job.trainer.save_checkpoint, folder / "lightning.ckpt")


@probe
def hook_save(job, folder):
    hooks = [lambda staging: write_file(job.tracked.local_state(), staging / "native.pt")]
    return timed(manager_in(folder).save, Tracked({}), step=1, info={}, private=None, hooks=hooks)


@probe
def save_and_prune(job, folder):
    job.save(manager_in(folder))
    return timed(job.save, manager_in(folder), 2)


@probe
def state_size(job, folder):
    return sum(tensor.nbytes for tensor in job.tensors)


@probe
def save_memory(job, folder):
    def peak():
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10

    release_freed_memory()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak to the present size.
    before = peak()
    job.save(manager_in(folder))
    return max(0, peak() - before)


@probe
def clone(job, folder):
    return timed(lambda tensors: [tensor.clone() for tensor in tensors], job.tensors)


@probe
def first_stall(job, folder):
    return job.stall(manager_in(folder), 1)


@probe
def copy_in_place(job, folder):
    """The cheapest copy there is: into memory that is mapped already."""
    pairs = [(tensor.clone(), tensor) for tensor in job.tensors]
    return timed(lambda: [target.copy_(source) for target, source in pairs])


@probe
def later_stall(job, folder):
    manager = manager_in(folder)
    job.stall(manager, 1)
    return job.stall(manager, 2)


def warm(folder):
    """Both loads read from the page cache, where our checksum pass weighs the most."""
    os.sync()
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            while file.read(1 << 20):
                pass


@probe
def torch_load(job, folder):
    torch.save(job.tracked.local_state(), folder / "plain.pt")
    warm(folder)
    return timed(torch.load, folder / "plain.pt", weights_only=True)


@probe
def load(job, folder):
    """Unlike its peer, this also runs the start-up checks and fills the model and a new optimizer."""
    job.save(manager_in(folder))
    warm(folder)
    fresh = Tracked({"model": job.model, "optimizer": job.model.configure_optimizers()})
    return timed(manager_in(folder).restore, fresh)


def on_all_ranks(function):
    """A probe that runs `function(job, manager)` on each rank at once, and returns the longest time."""

    @functools.wraps(function)
    def on_rank_0(job, folder):
        job.peers.gather_and_broadcast("next", [function.__name__, str(folder)], lambda values: values[0])
        return on_rank_0.on_each(job, folder)

    def on_each(job, folder):
        seconds = function(job, manager_in(folder, job.peers))
        return job.peers.gather_and_broadcast("seconds", seconds, max)

    on_rank_0.on_each = on_each
    return probe(on_rank_0)


@on_all_ranks
def ranks_save(job, manager):
    return timed(job.save, manager)


@on_all_ranks
def ranks_clone(job, manager):
    return clone(job, None)


@on_all_ranks
def ranks_first_stall(job, manager):
    return job.stall(manager, 1)


@on_all_ranks
def ranks_later_stall(job, manager):
    job.stall(manager, 1)
    return job.stall(manager, 2)


@contextlib.contextmanager
def as_rank(job, rank, server):
    """Gives `job` the peers that a guard's saves have."""
    event_log = EventLog(*(store.connect(server, "job") for _ in range(2)), rank, RANKS, print)
    job.peers = StorePeers(event_log, "save")
    event_log.start()
    yield
    job.peers.gather_and_broadcast("end", None, lambda _: None, last=True)
    event_log.close(10)


def follow_rank_0(job, rank, ports):
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    for tensor in job.tensors:
        tensor.mul_(1)  # So that this rank reads memory of its own, as a real one does.
    with as_rank(job, rank, dist.TCPStore("127.0.0.1", ports.get())):
        job.peers.gather_and_broadcast("ready", None, None)
        while order := job.peers.gather_and_broadcast("next", None, None):
            PROBES[order[0]].on_each(job, Path(order[1]))


@contextlib.contextmanager
def with_other_ranks(job):
    context = multiprocessing.get_context("fork")
    ports = context.SimpleQueue()
    others = [
        context.Process(target=follow_rank_0, args=(job, n, ports), daemon=True) for n in range(1, RANKS)
    ]
    for process in others:
        process.start()
    listener = socket.create_server(("127.0.0.1", 0))  # torch's own would listen on all addresses.
    port = listener.getsockname()[1]
    server = dist.TCPStore(
        "127.0.0.1", port, None, True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    for _ in others:
        ports.put(port)
    with as_rank(job, 0, server):
        job.peers.gather_and_broadcast("ready", None, lambda _: None)
        yield
        job.peers.gather_and_broadcast("next", None, lambda _: None)
    for process in others:
        process.join(60)


def measure(job, root, rows, rounds):
    """The median of each probe that `rows` name."""
    wanted = {name for row in rows for name in (row.ours, row.peer)}
    results = {name: [] for name in PROBES if name in wanted}
    for _ in range(rounds):
        for name, values in results.items():
            folder = Path(tempfile.mkdtemp(dir=root))
            os.sync()  # Or this probe would pay for what the last one left unwritten.
            values.append(PROBES[name](job, folder))
            shutil.rmtree(folder)
    return {name: statistics.median(values) for name, values in results.items()}


def show(report, rows, medians):
    for row in rows:
        ours, peer = medians[row.ours], medians[row.peer]
        text = size_text if row.unit == "B" else "{:.3f} s".format
        target = () if row.at_most is None else (ours / peer <= row.at_most, f"at most {row.at_most:.2f}")
        report.row(f"{row.title}: {text(ours)}, {row.peer} {text(peer)}", f"{ours / peer:.2f}", *target)


def main():
    args = add_options(parser(__doc__)).parse_args()
    if args.tiny:
        args.size, args.rounds = TINY_SIZE, 1
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    with tempfile.TemporaryDirectory(prefix="preempt-benchmark-", dir=args.dir) as root:
        job = Job(args.size, root)
        with with_other_ranks(job):
            medians = measure(job, root, ROWS, args.rounds)
    print(f"{size_text(medians['state_size'])} of state, medians of {args.rounds} rounds")
    report = Report(args.tiny)
    show(report, ROWS, medians)
    report.exit()


if __name__ == "__main__":
    main()
