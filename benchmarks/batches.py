"""What the guard costs a loop with short steps, and a resume at 99% of an epoch beside one at 1%.

Run `python -m benchmarks.batches`. It exits 1 if a target is missed.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Sampler

import preempt
from benchmarks._report import Report, parser

LOOP_TARGET, ISOLATED_TARGET, RESUME_TARGET = 1.03, 1.05, 1.15
BATCH_SIZE, SHORT_EPOCHS = 16, 10


@dataclasses.dataclass(frozen=True)
class Size:
    steps: int = 1000
    rounds: int = 9
    samples: int = 1_000_000


TINY = Size(steps=10, rounds=1, samples=30_000)


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class Backwards(Sampler):
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return reversed(range(self.length))


class NoGuard:
    """Lets the same loop run bare."""

    steps = 0
    epochs = range

    def batches(self, loader):
        return loader

    def step(self):
        self.steps += 1


def over_batches(guard, loader, train):
    for batch in guard.batches(loader):
        train(batch)
        guard.step()


def with_enumerate(guard, loader, train):
    for _index, batch in enumerate(guard.batches(loader)):
        train(batch)
        guard.step()


def over_short_epochs(guard, loader, train):
    for _ in guard.epochs(SHORT_EPOCHS):
        for batch in guard.batches(loader):
            train(batch)
            guard.step()


def over_a_range(guard, batches, train):
    for index in range(len(batches)):
        train(batches[index])
        guard.step()


def with_while(guard, batches, train):
    while guard.steps < len(batches):
        train(batches[guard.steps])
        guard.step()


def shuffled(rows, **options):
    return DataLoader(rows, BATCH_SIZE, shuffle=True, **options)


def stacked(rows):
    return rows.view(-1, BATCH_SIZE, rows.shape[1])


LOOPS = {
    "shuffled loader": (over_batches, shuffled, LOOP_TARGET),
    "list": (over_batches, lambda rows: list(rows.split(BATCH_SIZE)), LOOP_TARGET),
    "stream": (over_batches, lambda rows: DataLoader(Stream(rows), BATCH_SIZE), ISOLATED_TARGET),
    "custom sampler": (
        over_batches,
        lambda rows: DataLoader(rows, BATCH_SIZE, sampler=Backwards(len(rows))),
        ISOLATED_TARGET,
    ),
    "one worker": (over_batches, functools.partial(shuffled, num_workers=1), LOOP_TARGET),
    "enumerate": (with_enumerate, shuffled, LOOP_TARGET),
    "ten short epochs": (over_short_epochs, lambda rows: shuffled(rows[::SHORT_EPOCHS]), LOOP_TARGET),
    "range": (over_a_range, stacked, LOOP_TARGET),
    "while": (with_while, stacked, LOOP_TARGET),
}
"""By label: the loop, what makes its data from the rows, and the target."""


def overhead(loop, data, size: Size) -> tuple[float, float]:
    """The median ratio of a whole guarded loop to a bare one, run in turn, and the seconds of a bare step.

    Each round has a new guard, so what a guard does once, as its loops start, is counted too.
    """
    model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
    optimizer = torch.optim.AdamW(model.parameters())

    def train(batch):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    def seconds(guard):
        began = time.perf_counter()
        loop(guard, data, train)
        return time.perf_counter() - began

    def guarded_seconds():
        with tempfile.TemporaryDirectory() as folder, preempt.Guard(dir=folder) as guard:
            guard.resume(model=model, optimizer=optimizer)
            return seconds(guard)

    rounds = [(seconds(NoGuard()), guarded_seconds()) for _ in range(size.rounds)]
    ratio = statistics.median(guarded / bare for bare, guarded in rounds)
    return ratio, min(bare for bare, _ in rounds) / size.steps


def resume_times(make: Callable[[], Any], size: Size) -> tuple[float, float]:
    """The time to the first batch after a resume at 1% and at 99%, over the bare loader's at 0%."""
    times: dict[int, list[float]] = {0: [], 1: [], 99: []}
    with tempfile.TemporaryDirectory() as root:

        def attempt(percent: int, stop_at: int | None) -> float:
            loader = make()
            with contextlib.suppress(preempt.Preempted), preempt.Guard(dir=f"{root}/{percent}") as guard:
                guard.resume()
                start = time.perf_counter()
                for index, _ in guard.batches(loader).enumerate():
                    took = time.perf_counter() - start
                    if stop_at is None or index == stop_at:
                        guard.request_stop()
                        guard.step()
            return took

        for percent in (1, 99):
            attempt(percent, len(make()) * percent // 100)
        for _ in range(size.rounds):
            loader, start = make(), time.perf_counter()
            next(batches := iter(loader))
            times[0].append(time.perf_counter() - start)
            del batches
            for percent in (1, 99):
                times[percent].append(attempt(percent, None))
    return min(times[1]) / min(times[0]), min(times[99]) / min(times[0])


def main() -> None:
    tiny = parser(__doc__).parse_args().tiny
    report, size = Report(tiny), TINY if tiny else Size()
    logging.getLogger("preempt").setLevel(logging.ERROR)
    torch.set_num_threads(1)

    print(f"Time of a guarded loop over that of a bare one, {size.steps:,} steps")
    rows = torch.randn(size.steps * BATCH_SIZE, 32, generator=torch.Generator().manual_seed(0))
    for label, (loop, make_data, target) in LOOPS.items():
        ratio, step_s = overhead(loop, make_data(rows), size)
        report.row(
            f"{label}: {step_s * 1000:.2f} ms a step", f"{ratio:.3f}", ratio <= target, f"at most {target}"
        )

    print(f"Time to the first batch, resuming at 99% over resuming at 1%, {size.samples:,} samples")
    samples: Any = range(size.samples)
    loaders = {
        "shuffle=True": lambda: DataLoader(samples, 256, shuffle=True),
        "DistributedSampler": lambda: DataLoader(samples, 256, sampler=DistributedSampler(samples, 1, 0)),
    }
    for label, make in loaders.items():
        early, late = resume_times(make, size)
        what = f"{label}: {early:.2f} and {late:.2f} times a bare start"
        report.row(what, f"{late / early:.3f}", late / early <= RESUME_TARGET, f"at most {RESUME_TARGET}")
    report.exit()


if __name__ == "__main__":
    main()
