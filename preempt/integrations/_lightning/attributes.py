"""Notices a module's plain attributes that training had changed, and that a resume has put back to the start.

A list of outputs or a running sum is in no checkpoint, so the epoch's average silently covers only its rest.
"""

from __future__ import annotations

from collections import deque
from typing import Any

import torch

from preempt._log import log

_Summary = int | float | str
_BLANK = (0, "0 item(s)")


class PlainAttributes:
    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self._at_start = self._summaries()

    def changed(self) -> dict[str, _Summary]:
        return {name: now for name, now in self._summaries().items() if now != self._at_start.get(name)}

    def warn_of_lost(self, saved: dict[str, _Summary]) -> None:
        now = self._summaries()
        lost = [
            f"self.{name} was {then}, and is {now[name]}"
            for name, then in saved.items()
            if now.get(name, then) != then and now[name] in (*_BLANK, self._at_start.get(name))
        ]
        if lost:
            log.warning(
                "no checkpoint holds some attributes of %s, so what is computed from them is wrong after "
                "this resume: %s. Keep them in on_save_checkpoint and on_load_checkpoint, or in a "
                "torchmetrics Metric.",
                type(self._module).__name__,
                "; ".join(lost),
            )

    def _summaries(self) -> dict[str, _Summary]:
        found = ((name, _summary(value)) for name, value in vars(self._module).items() if name[0] != "_")
        return {name: summary for name, summary in found if summary is not None}


def _summary(value: Any) -> _Summary | None:
    if isinstance(value, list | dict | set | deque):
        return f"{len(value)} item(s)"
    if isinstance(value, torch.Tensor):
        return "a tensor"  # Reading it would wait for the device.
    return value if type(value) in (int, float) and value == value else None
