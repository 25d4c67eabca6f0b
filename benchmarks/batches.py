"""What `guard.batches` costs: its time beside the bare loader's, and a resume at 99% beside one at 1%.

Run `python benchmarks/batches.py`. It exits 1 if a target is missed.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, Sampler

import preempt

OVERHEAD_TARGET, RESUME_TARGET = 1.02, 1.15
BATCHES, ROUNDS, SAMPLES = 500, 12, 1_000_000


def work(value: int) -> int:
    end = time.perf_counter() + 0.001
    while time.perf_counter() < end:
        pass
    return value


class Slow(Dataset[int]):
    def __len__(self) -> int:
        return BATCHES

    def __getitem__(self, index: int) -> int:
        return work(index)


class SlowStream(IterableDataset[int]):
    def __iter__(self) -> Iterator[int]:
        return map(work, range(BATCHES))


class Custom(Sampler[int]):
    def __iter__(self) -> Iterator[int]:
        return iter(range(BATCHES))


def waits(batches: Iterable[Any]) -> list[float]:
    """The seconds that each batch of an epoch took, the first with the epoch's start, and then its end."""
    marks = [time.perf_counter(), *(time.perf_counter() for _ in batches), time.perf_counter()]
    return [b - a for a, b in itertools.pairwise(marks)]


def overhead(make: Callable[[], Any]) -> tuple[float, float, float]:
    """The ratio of whole epochs, run in turn; that of two bare ones, which is noise; and seconds a batch.

    Each batch counts with its median time, to shed noise. Loaders are made anew for each round, because
    a worker that happens to share a core with us stays slow for as long as it lives.
    """
    rounds: tuple[list[list[float]], ...] = ([], [], [])
    with tempfile.TemporaryDirectory() as folder, preempt.Guard(dir=folder) as guard:
        guard.resume()
        for turn in range(ROUNDS):
            for side in ((turn + offset) % 3 for offset in range(3)):
                loader = make()
                batches = guard.batches(loader) if side == 1 else loader
                if loader.persistent_workers:
                    next(iter(batches))
                rounds[side].append(waits(batches))
    without, with_us, again = (sum(map(statistics.median, zip(*side, strict=True))) for side in rounds)
    return with_us / without, again / without, without / BATCHES


def resume_times(make: Callable[[], Any]) -> tuple[float, float]:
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
                        while True:
                            guard.step()
            return took

        for percent in (1, 99):
            attempt(percent, len(make()) * percent // 100)
        for _ in range(ROUNDS):
            loader, start = make(), time.perf_counter()
            next(batches := iter(loader))
            times[0].append(time.perf_counter() - start)
            del batches
            for percent in (1, 99):
                times[percent].append(attempt(percent, None))
    return min(times[1]) / min(times[0]), min(times[99]) / min(times[0])


def main() -> int:
    logging.getLogger("preempt").setLevel(logging.ERROR)
    missed = False

    def report(label: str, ratio: float, target: float, extra: str = "") -> None:
        nonlocal missed
        missed |= ratio > target
        print(f"  {label:<22}{ratio:.3f}  (at most {target}){extra}{'  MISSED' * (ratio > target)}")

    print("Time with guard.batches over time without, 1 ms of work a batch")
    shuffled = functools.partial(DataLoader, Slow(), shuffle=True)
    loaders: dict[str, Callable[[], Any]] = {
        "no workers": shuffled,
        "one worker": functools.partial(shuffled, num_workers=1),
        "persistent worker": functools.partial(shuffled, num_workers=1, persistent_workers=True),
        "custom sampler": lambda: DataLoader(Slow(), sampler=Custom()),
        "iterable dataset": lambda: DataLoader(SlowStream()),
    }
    for label, make in loaders.items():
        ratio, noise, bare_s = overhead(make)
        report(label, ratio, OVERHEAD_TARGET, f"  {bare_s * 1000:.2f} ms a batch; bare twice {noise:.3f}")

    print(f"Time to the first batch, resuming at 99% over resuming at 1%, {SAMPLES:,} samples")
    samples: Any = range(SAMPLES)
    loaders = {
        "shuffle=True": lambda: DataLoader(samples, 256, shuffle=True),
        "DistributedSampler": lambda: DataLoader(samples, 256, sampler=DistributedSampler(samples, 1, 0)),
    }
    for label, make in loaders.items():
        early, late = resume_times(make)
        report(label, late / early, RESUME_TARGET, f"  {early:.2f} and {late:.2f} times a bare start")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
