"""What it costs to find the script's variables, beside a large dataset that must not be copied.

Each row is the time that `track="all"` adds to a save of `track="named"`, for one kind of dataset in a
variable. Run `python -m benchmarks.variables`. It exits 1 if a target is missed.
"""

import logging
import statistics
import tempfile
import time

import numpy as np
import torch

import preempt
from benchmarks._report import Report, parser

DATASETS = {
    "no dataset": lambda rows: None,
    "a tensor of 1 GB": lambda rows: torch.ones(rows, 250),
    "a NumPy array of 1 GB": lambda rows: np.ones((rows, 125)),
    "a list of a million tuples": lambda rows: [(f"image-{n}.png", n % 10) for n in range(rows)],
    "a dict of a million lists": lambda rows: {n: [n, n + 1] for n in range(rows)},
    "2,000 tensors of 60 kB": lambda rows: [torch.ones(15_000) for _ in range(rows // 500)],
}


def deep_model():
    """It has as many modules as a language model of 24 layers, and few weights."""
    return torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 24)


def train(dataset, track, saves):
    """Returns the median time of a save, the bytes of the last, and the time until the second step."""
    model = deep_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scheduler, seconds = torch.optim.lr_scheduler.StepLR(optimizer, 1), []
    with tempfile.TemporaryDirectory() as folder, preempt.Guard(dir=folder, track=track) as guard:
        began = time.perf_counter()
        guard.resume(model=model, optimizer=optimizer)
        for epoch in guard.epochs(saves):
            for _ in guard.batches([0]):
                optimizer.step()
                scheduler.step()
                guard.step()
            if epoch == 0:
                start_s = time.perf_counter() - began
            before = time.perf_counter()
            checkpoint = guard.save()
            seconds.append(time.perf_counter() - before)
        size = sum(path.stat().st_size for path in checkpoint.rglob("*"))
    return statistics.median(seconds), size, start_s


def epoch_s(track, epochs):
    """Of an epoch with ten empty steps."""
    model = deep_model()
    with tempfile.TemporaryDirectory() as folder, preempt.Guard(dir=folder, track=track) as guard:
        guard.resume(model=model)
        began = time.perf_counter()
        for _ in guard.epochs(epochs):
            for _ in guard.batches(range(10)):
                guard.step()
        return (time.perf_counter() - began) / epochs


def main():
    tiny = parser(__doc__).parse_args().tiny
    rows, saves = (1000, 1) if tiny else (1_000_000, 9)
    logging.getLogger("preempt").setLevel(logging.WARNING)
    torch.set_num_threads(1)
    report = Report(tiny)
    for title, make in DATASETS.items():
        dataset = make(rows)
        named, found = (train(dataset, track, saves) for track in ("named", "all"))
        added_ms, added_kib = max(1000 * (found[0] - named[0]), 0), (found[1] - named[1]) / 1024
        report.row(f"{title}: added to a save", f"{added_ms:.0f} ms", added_ms < 50, "under 50 ms")
        report.row(
            f"{title}: added to a checkpoint", f"{added_kib:.0f} KiB", added_kib < 100, "under 100 KiB"
        )
        report.row(f"{title}: added to the start", f"{1000 * (found[2] - named[2]):.0f} ms")
        del dataset
    added_s = epoch_s("all", saves * 100) - epoch_s("named", saves * 100)
    report.row("added to each epoch", f"{1000 * added_s:.2f} ms")
    report.exit()


if __name__ == "__main__":
    main()
