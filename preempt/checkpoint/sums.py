"""A few sums of an optimizer's state and weights, which tell after a resume whether they were put back.

Hashes would tell only whether values are equal. Sums also tell how far apart they are, and so set a script
that has loaded an older checkpoint of its own apart from one that has loaded nothing.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from preempt.checkpoint import tree
from preempt.checkpoint.weights import local_data

Sums = dict[str, Any]
"""Of an optimizer's `state`, of the `rates` that a scheduler sets, and of its `weights` by number.

It has keys only for what no tracked object is sure to hold. Checkpoints store it.
"""

_DROPPED = 0.8  # Weights that are this share of training's distance away from the saved ones were not loaded.


def of_tensor(tensor: torch.Tensor) -> list[float]:
    """Of up to 16 stretches. Their distance from another tensor's is about that between the tensors."""
    sums = []
    for data in local_data(tensor):
        count = min(16, data.numel())
        rows = data.reshape(-1)[: data.numel() // count * count].view(count, -1)
        sums += rows.sum(1, dtype=torch.float32).nan_to_num().tolist()
    return sums


def of_state(optimizer: torch.optim.Optimizer) -> Sums:
    sums = []
    for state in list(optimizer.state.values())[:4]:
        for _, value in tree.leaves(state):
            if isinstance(value, torch.Tensor):
                sums += of_tensor(value)
            elif isinstance(value, int | float) and not math.isnan(value):
                sums.append(float(value))
    return {"state": sums, "rates": [float(g["lr"]) for g in optimizer.param_groups if "initial_lr" in g]}


def copies(sums: Sums, others: Iterable[torch.Tensor]) -> set[int]:
    """The numbers of the weights that have the values of one of `others`."""
    known = {tuple(of_tensor(other)) for other in others}
    return {number for number, each in sums.get("weights", {}).items() if tuple(each) in known}


def without(sums: Sums, numbers: Collection[int]) -> Sums:
    return {**sums, "weights": {n: each for n, each in sums.get("weights", {}).items() if n not in numbers}}


@dataclass(frozen=True, order=True)
class Loss:
    """What a resume has not put back. The smaller of two is the better match."""

    state: bool
    weights: bool
    distance: float
    """Of the weights from the saved ones. It is 0 if they are back."""

    @property
    def is_none(self) -> bool:
        return not (self.state or self.distance)


def loss(start: Sums, saved: Sums, live: Sums, *, by_rates: bool) -> Loss:
    """From an optimizer's sums before the run's first step, at the save, and before its next step."""
    # The rates may well be back at their start, so they count only where nothing else can tell.
    key = "rates" if by_rates and not saved.get("state") else "state"
    state = key in live and live[key] == start.get(key) != saved.get(key, live[key])
    left = trained = 0.0
    for number, then in saved.get("weights", {}).items():
        now, first = (sums.get("weights", {}).get(number, ()) for sums in (live, start))
        noise = 1e-6 * math.hypot(*then)  # Another device adds in another order.
        if len(now) == len(first) == len(then) and min(math.dist(now, then), math.dist(first, then)) > noise:
            left += math.dist(now, then)
            trained += math.dist(first, then)
    has_own_checkpoint = live.get("state") not in (None, start.get("state"), saved.get("state"))
    return Loss(state, left > 0 and left >= _DROPPED * trained and not has_own_checkpoint, left)
