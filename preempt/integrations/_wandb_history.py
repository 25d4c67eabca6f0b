"""Which rows a W&B run has, so that a resumed job logs each once.

W&B can neither drop rows nor tell which training step they came from, and a kill loses those that its service
still held. So we keep a journal. A resumed job sends again what is missing before its checkpoint, and passes
over what it has sent beyond it.
"""

from __future__ import annotations

import collections
import contextlib
import importlib
import json
import numbers
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from preempt._run.own_files import PREFIX

_BLOCK, _HEADER = 32768, struct.Struct("<IHB")
_WHOLE, _LAST = 1, 4


class RowLog:
    """A row has the guard's `steps`, W&B's `step`, whether the script `chose` that, `keys` and `numbers`."""

    def __init__(self, folder: Path, *, is_new: bool) -> None:
        self._path = folder / f"{PREFIX}wandb-rows.jsonl"
        self._sent: collections.Counter[str] = collections.Counter()
        self._rows: list[dict[str, Any]] = []
        with contextlib.suppress(OSError):
            for line in () if is_new else self._path.read_text().splitlines():
                with contextlib.suppress(ValueError):  # A kill has cut it short.
                    self._rows.append(json.loads(line))

    def rewind(self, steps: int, last_step: int) -> list[dict[str, Any]]:
        """The job resumes at `steps`, and W&B has all up to its `last_step`. Returns the missing rows."""
        rows, self._rows = self._rows, []
        missing = [row for row in rows if row["step"] > last_step and row["steps"] <= steps]
        repeated = [row for row in rows if row["steps"] >= steps and row["step"] <= last_step]
        self._sent.update(_signature(row) for row in (*repeated, *missing) if row["steps"] >= steps)
        with contextlib.suppress(OSError):
            self._path.write_text("".join(f"{json.dumps(row)}\n" for row in (*repeated, *missing)))
        return missing

    def add(self, data: Mapping[str, Any], steps: int, step: int, *, chose: bool) -> bool:
        """Returns False for a row that an earlier attempt has sent."""
        row = {"steps": steps, "step": step, "chose": chose, "keys": sorted(data)}
        if self._sent[signature := _signature(row)]:
            self._sent[signature] -= 1
            return False
        values = {key: each.item() if getattr(each, "ndim", 1) == 0 else each for key, each in data.items()}
        row["numbers"] = {key: each for key, each in values.items() if isinstance(each, numbers.Real)}
        with contextlib.suppress(OSError, TypeError), self._path.open("a") as file:
            file.write(f"{json.dumps(row)}\n")
        return True


def _signature(row: Mapping[str, Any]) -> str:
    return repr((row["steps"], row["keys"], row["chose"] and row["step"]))


def last_step_offline(run: Any) -> int:
    """The highest in the files of the run's earlier attempts, which `wandb sync` will upload."""
    kind = importlib.import_module("wandb.proto.wandb_internal_pb2").Record
    own, last = Path(run.dir).parent, -1
    for path in sorted(own.parent.glob(f"offline-run-*-{run.id}/run-{run.id}.wandb"), reverse=True):
        for data in _records(path) if path.parent != own else ():
            with contextlib.suppress(Exception):
                record = kind.FromString(data)
                last = max(last, record.history.step.num if record.HasField("history") else -1)
        if last >= 0:
            break
    return last


def _records(path: Path) -> Iterator[bytes]:
    """The file is a LevelDB log, after a header of seven bytes. W&B has no public reader for it."""
    content, at, parts = path.read_bytes(), _HEADER.size, b""
    while at + _HEADER.size <= len(content):
        _, length, kind = _HEADER.unpack_from(content, at)
        at += _HEADER.size + length
        parts += content[at - length : at]
        if kind in (_WHOLE, _LAST) and at <= len(content):
            yield parts
            parts = b""
        at += room if (room := -at % _BLOCK) < _HEADER.size else 0
