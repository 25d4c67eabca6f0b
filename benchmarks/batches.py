"""What `guard.batches` costs: its time beside the bare loader's, and a resume at 99% beside one at 1%.

Run `python -m benchmarks.batches`. It exits 1 if a target is missed.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import logging
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, Sampler

import preempt
from benchmarks._report import Report, parser

OVERHEAD_TARGET, RESUME_TARGET = 1.02, 1.15


@dataclasses.dataclass(frozen=True)
class Size:
    batches: int = 500
    rounds: int = 12
    samples: int = 1_000_000


TINY = Size(batches=5, rounds=1, samples=30_000)


def work(value: int) -> int:
    end = time.perf_counter() + 0.001
    while time.perf_counter() < end:
        pass
    return value


@dataclasses.dataclass
class Slow(Dataset[int]):
    length: int

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> int:
        return work(index)


@dataclasses.dataclass
class SlowStream(IterableDataset[int]):
    length: int

    def __iter__(self) -> Iterator[int]:
        return map(work, range(self.length))


@dataclasses.dataclass
class Custom(Sampler[int]):
    length: int

    def __iter__(self) -> Iterator[int]:
        return iter(range(self.length))


def waits(batches: Iterable[Any]) -> list[float]:
    """The seconds that each batch of an epoch took, the first with the epoch's start, and then its end."""
    marks = [time.perf_counter(), *(time.perf_counter() for _ in batches), time.perf_counter()]
    return [b - a for a, b in itertools.pairwise(marks)]


def overhead(make: Callable[[], Any], size: Size) -> tuple[float, float, float]:
    """The ratio of whole epochs, run in turn; that of two bare ones, which is noise; and seconds a batch.

    Each batch counts with its median time, to shed noise. Loaders are made anew for each round, because
    a worker that happens to share a core with us stays slow for as long as it lives.
    """
    rounds: tuple[list[list[float]], ...] = ([], [], [])
    with tempfile.TemporaryDirectory() as folder, preempt.Guard(dir=folder) as guard:
        guard.resume()
        for turn in range(size.rounds):
            for side in ((turn + offset) % 3 for offset in range(3)):
                loader = make()
                batches = guard.batches(loader) if side == 1 else loader
                if loader.persistent_workers:
                    next(iter(batches))
                rounds[side].append(waits(batches))
    without, with_us, again = (sum(map(statistics.median, zip(*side, strict=True))) for side in rounds)
    return with_us / without, again / without, without / size.batches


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

    print("Time with guard.batches over time without, 1 ms of work a batch")
    shuffled = functools.partial(DataLoader, Slow(size.batches), shuffle=True)
    loaders: dict[str, Callable[[], Any]] = {
        "no workers": shuffled,
        "one worker": functools.partial(shuffled, num_workers=1),
        "persistent worker": functools.partial(shuffled, num_workers=1, persistent_workers=True),
        "custom sampler": lambda: DataLoader(Slow(size.batches), sampler=Custom(size.batches)),
        "iterable dataset": lambda: DataLoader(SlowStream(size.batches)),
    }
    for label, make in loaders.items():
        ratio, noise, bare_s = overhead(make, size)
        what = f"{label}: {bare_s * 1000:.2f} ms a batch, bare twice {noise:.3f}"
        report.row(what, f"{ratio:.3f}", ratio <= OVERHEAD_TARGET, f"at most {OVERHEAD_TARGET}")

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
