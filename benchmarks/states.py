"""The start, a save and a resume of states of many shapes, each as a ratio to torch's own way.

    python -m benchmarks.states
    python -m benchmarks.states --shapes columns scalars records tensors frames
    python -m benchmarks.states --shapes replay history columns records --found

A start and a save are compared to `torch.save` with fsync, and a resume to `torch.load` with
`load_state_dict`. The save is the run's second. Each ratio is the median over the rounds. With `--found`, the
containers are not given to `resume()`, and the loop fills them. Exits 1 if a target is missed.
"""

import collections
import contextlib
import dataclasses
import gc
import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

import preempt
from benchmarks._report import Report, parser
from preempt._base.log import log

Transition = collections.namedtuple("Transition", "before action reward done")


@dataclasses.dataclass
class Record:
    step: int
    loss: float


class Replay:
    def __init__(self, items):
        self.items = items

    def state_dict(self):
        return {"items": self.items}

    def load_state_dict(self, state):
        self.items = state["items"]


def layers(count, width):
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(count)))


# Each is a function of the divisor of its size.
MODELS = {
    "experts": lambda by: layers(3000 // by, 32),
    "dense": lambda by: layers(max(64 // by, 1), 1024),
    "frozen": lambda by: nn.Sequential(layers(48, 2048 // by).requires_grad_(False), nn.Linear(2048, 512)),
}
CONTAINERS = {
    "replay": lambda by: collections.deque(
        (np.full(8, i, "f"), i % 4, 1.0, False) for i in range(100_000 // by)
    ),
    "history": lambda by: [{"step": i, "loss": i / 7} for i in range(200_000 // by)],
    "columns": lambda by: {key: [i / 7 for i in range(200_000 // by)] for key in "abcde"},
    "scalars": lambda by: [np.float32(i) for i in range(200_000 // by)],
    "records": lambda by: [(Record(i, i / 7), Transition(i, 1, 1.0, False)) for i in range(100_000 // by)],
    "tensors": lambda by: [torch.full((8,), i) for i in range(30_000 // by)],
    "frames": lambda by: collections.deque(np.full((84, 84), i % 256, "B") for i in range(30_000 // by)),
}
TARGETS = {
    "replay": (0.5, 0.5, 1.2),
    "history": (0.5, 0.5, 1.2),
    "experts": (0.5, 0.5, 0.5),
    "dense": (0.1, 1.0, 1.5),
    "frozen": (0.1, 0.2, 1.0),
}
PEERS = {"start": "torch.save", "save": "torch.save", "resume": "torch.load"}


def build(shape, by, *, with_container=True):
    model = MODELS[shape](by) if shape in MODELS else nn.Linear(8, 4)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])
    for weight in optimizer.param_groups[0]["params"]:
        weight.grad = torch.ones_like(weight)
    optimizer.step()
    objects = {"model": model, "optimizer": optimizer}
    if shape in CONTAINERS and with_container:
        items = CONTAINERS[shape](by)
        objects["data"] = Replay(items) if isinstance(items, collections.deque) else {"items": items}
    return objects


@contextlib.contextmanager
def timing(seconds, name):
    gc.collect()
    began = time.perf_counter()
    yield
    seconds[name] = time.perf_counter() - began


def time_torch(objects, path):
    seconds = {}
    with timing(seconds, "torch.save"), path.open("wb") as file:
        torch.save(
            {name: it if isinstance(it, dict) else it.state_dict() for name, it in objects.items()}, file
        )
        file.flush()
        os.fsync(file.fileno())
    with timing(seconds, "torch.load"):
        for name, state in torch.load(path, weights_only=False).items():
            (objects[name].update if isinstance(objects[name], dict) else objects[name].load_state_dict)(
                state
            )
    return seconds


def time_attempt(folder, shape, by, *, is_found):
    """The first call for a folder starts and saves, and the second resumes."""
    objects, seconds, found = build(shape, by, with_container=not is_found), {}, {}
    with contextlib.suppress(preempt.Preempted), preempt.Guard(dir=folder, ignore="seconds") as guard:
        with timing(seconds, "resume" if (folder / "step-2").exists() else "start"):
            guard.resume(**objects)
            epochs = iter(guard.epochs(1))
            next(epochs)  # What the guard has found comes back only when the loops start.
        if guard.steps:
            assert bool(found) == is_found
            return seconds
        if is_found:
            found["items"] = CONTAINERS[shape](by)
        objects["optimizer"].step()
        guard.step()
        guard.save()
        objects["optimizer"].step()
        guard.step()
        with timing(seconds, "save"):
            guard.save()
        guard.request_stop()
        guard.step()
    return seconds


def one_round(folder, shape, by, is_found):
    seconds = time_torch(build(shape, by), folder / "plain.pt")
    seconds |= time_attempt(folder / "run", shape, by, is_found=is_found)
    seconds |= time_attempt(folder / "run", shape, by, is_found=is_found)
    shutil.rmtree(folder)
    return seconds


def main():
    options = parser(__doc__)
    options.add_argument("--shapes", nargs="+", choices=[*CONTAINERS, *MODELS], default=list(TARGETS))
    options.add_argument("--found", action="store_true", help="leave the containers for the guard to find")
    options.add_argument("--rounds", type=int, default=3, choices=range(1, 100), metavar="N")
    options.add_argument("--dir", type=Path, help="on the disk to measure (default: the temporary folder)")
    args = options.parse_args()
    by, rounds = (100, 1) if args.tiny else (1, args.rounds)
    log.setLevel("ERROR")
    report = Report(args.tiny)
    with tempfile.TemporaryDirectory(prefix="preempt-benchmark-", dir=args.dir) as root:
        os.environ["XDG_STATE_HOME"] = root
        one_round(Path(tempfile.mkdtemp(dir=root)), "history", 1000, False)  # It pays for the imports.
        for shape in args.shapes:
            is_found = args.found and shape in CONTAINERS
            results = [
                one_round(Path(tempfile.mkdtemp(dir=root)), shape, by, is_found) for _ in range(rounds)
            ]
            for number, (ours, peer) in enumerate(PEERS.items()):
                ratio = statistics.median(each[ours] / each[peer] for each in results)
                times = (
                    f"{name} {statistics.median(each[name] for each in results):.3f} s"
                    for name in (ours, peer)
                )
                most = TARGETS[shape][number] if shape in TARGETS and not is_found else None
                target = () if most is None else (ratio <= most, f"at most {most}")
                report.row(f"{shape}: {', '.join(times)}", f"{ratio:.2f}", *target)
    report.exit()


if __name__ == "__main__":
    main()
