"""Keeps apart the trainings that one script runs, one after another, with the same callback options."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator
from pathlib import Path

from preempt.config import Config

_finished: collections.Counter[tuple[Path | None, str | None]] = collections.Counter()


@contextlib.contextmanager
def apart(config: Config, word: str) -> Iterator[Config]:
    """The options for one training. A second in one folder would find the first's weights, and not train."""
    folder = config.dir and config.dir.absolute(), config.name
    earlier = _finished[folder] if any(folder) else 0
    yield Config(config, name=f"{config.name or word}-{earlier + 1}") if earlier else config
    _finished[folder] += 1
