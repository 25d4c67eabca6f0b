"""Lightning with our callback and without it, and the callback's save beside its peers.

    python -m benchmarks.lightning_overhead --size 1GiB

Training is two Gloo ranks with a tiny model, timed over the whole of `fit`: the guard's start and its final
save count. The two kinds take turns, and each ratio is of medians. Exits 1 if a target is missed.
"""

import logging
import os
import re
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import lightning
import torch

from benchmarks import checkpoints
from benchmarks._report import Report, parser
from benchmarks.checkpoints import Row
from preempt._run import record
from preempt.integrations.lightning import PreemptCallback

TRAINING_ROWS = [
    Row("Two ranks, whole fit", "callback", "stock", 1.0),
    Row("With 5 validations", "callback_validating", "stock_validating", 1.0),
]
SAVING_ROWS = [
    Row("Save", "callback_save", "raw_write", 1.2),
    Row("Save", "callback_save", "lightning_save", 1 / 1.5),
    Row("Peak extra memory", "callback_memory", "state_size", 0.1, unit="B"),
]


class Tiny(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)

    def training_step(self, batch, index):
        return self.layer(batch).square().mean()

    def validation_step(self, batch, index):
        self.layer(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def quiet():
    for name in ("lightning", "lightning.pytorch", "lightning.fabric", "pytorch_lightning", "preempt"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.simplefilter("ignore")


def trainer(**options):
    silent = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    environment = lightning.fabric.plugins.environments.LightningEnvironment()
    return lightning.Trainer(
        accelerator="cpu", enable_checkpointing=False, plugins=[environment], **silent, **options
    )


def train_in_turns(rank, root, steps, rounds, answers):
    quiet()
    torch.set_num_threads(1)
    os.environ.update(LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
    loader = torch.utils.data.DataLoader(torch.randn(8 * steps // 5, 8), batch_size=4, shuffle=True)
    held_out = torch.utils.data.DataLoader(torch.randn(32, 8), batch_size=4)
    names = [name for row in TRAINING_ROWS for name in (row.ours, row.peer)]
    seconds = {name: [] for name in names}
    for turn in range(rounds + 1):  # The first is a warm-up.
        for name in names[:: 1 if turn % 2 else -1]:
            callbacks = [PreemptCallback(dir=root / f"{name}-{turn}")] if "callback" in name else []
            job = trainer(devices=2, strategy="ddp", max_epochs=5 if turn else 1, callbacks=callbacks)
            began = time.perf_counter()
            job.fit(Tiny(), loader, held_out if "validating" in name else None)
            seconds[name].append(time.perf_counter() - began)
    if rank == 0:
        answers.put({name: statistics.median(values[1:]) for name, values in seconds.items()})


def measure_training(root, steps, rounds):
    port = lightning.fabric.plugins.environments.lightning.find_free_network_port()
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    # A fork is safe, since this process has computed nothing yet, and spares each rank the imports.
    answers = torch.multiprocessing.get_context("fork").SimpleQueue()
    torch.multiprocessing.start_processes(
        train_in_turns, (root, steps, rounds, answers), 2, start_method="fork"
    )
    return answers.get()


class PeakMemory(lightning.Callback):
    """Of what lies between the end of training and the end of `fit`: the final save."""

    def peak(self):
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10

    def on_train_end(self, _trainer, _model):
        checkpoints.release_freed_memory()
        Path("/proc/self/clear_refs").write_text("5")
        self.before = self.peak()

    def on_fit_end(self, _trainer, _model):
        self.extra = max(0, self.peak() - self.before)


class Idle(lightning.LightningModule):
    """The job's own layers and optimizer. A second state would take the warm pages that the peers get."""

    def __init__(self, job):
        super().__init__()
        self.layers, self.optimizer = job.model.layers, job.trainer.optimizers[0]

    def training_step(self, batch, index):
        return None

    def configure_optimizers(self):
        return self.optimizer


def fit_one_step(job, folder):
    memory = PeakMemory()
    loader = torch.utils.data.DataLoader(torch.randn(2, checkpoints.WIDTH), batch_size=2)
    trainer(devices=1, max_steps=1, callbacks=[PreemptCallback(dir=folder), memory]).fit(Idle(job), loader)
    return memory.extra


@checkpoints.probe
def callback_save(job, folder):
    """From the safe point to the durable commit, as the run's record has it."""
    fit_one_step(job, folder)
    (save,) = [event for event in record.read(folder) if event["event"] == "save"]
    return save["seconds"]


@checkpoints.probe
def callback_memory(job, folder):
    return fit_one_step(job, folder)


def main():
    options = checkpoints.add_options(parser(__doc__))
    options.add_argument("--only", choices=["training", "saving"], help="default: both")
    options.add_argument("--steps", type=int, default=2000, help="of each fit (default: 2000)")
    args = options.parse_args()
    if args.tiny:
        args.steps, args.size, args.rounds = 5, checkpoints.TINY_SIZE, 1
    if args.steps < 5:
        options.error("--steps must be 5 or more")
    quiet()
    report = Report(args.tiny)
    with tempfile.TemporaryDirectory(prefix="preempt-benchmark-", dir=args.dir) as root:
        if args.only != "saving":
            print(f"{args.steps} steps, medians of {args.rounds} rounds", flush=True)
            checkpoints.show(report, TRAINING_ROWS, measure_training(Path(root), args.steps, args.rounds))
        if args.only != "training":
            print(f"The callback's save, medians of {args.rounds} rounds")
            medians = checkpoints.measure(checkpoints.Job(args.size, root), root, SAVING_ROWS, args.rounds)
            checkpoints.show(report, SAVING_ROWS, medians)
    report.exit()


if __name__ == "__main__":
    main()
