"""Writes Lightning's `hpc_ckpt_N.ckpt` files, and remembers which training wrote each.

An *HPC checkpoint* is the file that Lightning's auto-requeue saves. Lightning loads the one with the highest
number in `default_root_dir`, whoever wrote it, and in `test` too. But the jobs of a sweep often share that
folder. So each file that we write has a hidden folder beside it. That folder reserves the number, holds the
file while it is being written, and names its owner.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from preempt._base.json_files import read_json, write_json
from preempt._run import run_dir, steady
from preempt.integrations._lightning import ckpt_file, private

_NAME = re.compile(r"hpc_ckpt_(\d+)\.ckpt")
_OWNER_FILE = "owner.json"
_fit_counters: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)
"""One for each `default_root_dir` in this process."""


@dataclasses.dataclass(frozen=True)
class HpcOwner:
    """The training that has written an HPC checkpoint. The fields' names are stored keys."""

    job: str
    fit: int
    """Numbers the calls of `fit` that share a `default_root_dir`."""
    command: str
    """Stands for the script and its arguments, without the dates and node names in those."""

    @classmethod
    def of_next_fit(cls, job: str, trainer: Any) -> HpcOwner:
        """Describe the fit that is about to begin. Call this only once for each, since it counts them."""
        command = run_dir.derived_name("", map(steady.part_of, sys.argv[1:]))
        return cls(job, next(_fit_counters[trainer.default_root_dir]), command)

    @classmethod
    def of_file(cls, path: object) -> HpcOwner | None:
        """Return the owner of a file, or None if it is no HPC checkpoint that we have written."""
        number = _number_of(path)
        if number is None:
            return None
        stored = read_json(_hidden_folder(Path(str(path)).parent, number) / _OWNER_FILE)
        if not stored:
            return None
        return cls(stored["job"], stored["fit"], stored["command"])

    def is_in_submission_of(self, job: str) -> bool:
        """Return whether the owner's job is that job, or another task of its array."""
        return self.job.partition("_")[0] == job.partition("_")[0]


def is_hpc_file(path: object) -> bool:
    return _number_of(path) is not None


def newest_of(owner: HpcOwner, trainer: Any) -> Path | None:
    """Return the newest HPC checkpoint that `owner` has written, if there is one."""
    files = _files_by_number(Path(trainer.default_root_dir))
    for number in sorted(files, reverse=True):
        if HpcOwner.of_file(files[number]) == owner:
            return files[number]
    return None


def write(trainer: Any, owner: HpcOwner) -> str:
    """Collective: write the next HPC checkpoint, and return its path."""
    strategy = trainer.strategy
    if "://" in trainer.default_root_dir:  # An object store has no rename, and needs none.
        path: str = strategy.broadcast(private.next_hpc_file(trainer))
        trainer.save_checkpoint(path)
        return path
    root = Path(trainer.default_root_dir)
    number = strategy.broadcast(_reserve_number(root, owner) if trainer.is_global_zero else None)
    staging = _hidden_folder(root, number)
    target = root / f"hpc_ckpt_{number}.ckpt"
    # Lightning's own write ends in a copy from the temporary folder, which a kill can cut short.
    ckpt_file.write_through_trainer(trainer, staging)
    if trainer.is_global_zero:
        (staging / ckpt_file.NAME).rename(target)
    strategy.barrier()
    return str(target)


def _reserve_number(root: Path, owner: HpcOwner) -> int:
    """Take the next free number. Of several jobs that try the same one, only one can make its folder."""
    number = max(_files_by_number(root), default=0)
    while True:
        number += 1
        try:
            _hidden_folder(root, number).mkdir(parents=True)
        except FileExistsError:
            continue
        write_json(_hidden_folder(root, number) / _OWNER_FILE, vars(owner))
        return number


def _hidden_folder(root: Path, number: int) -> Path:
    return root / f".hpc-{number}"  # Lightning would take any name with "ckpt_" in it for a checkpoint.


def _number_of(path: object) -> int | None:
    match = _NAME.fullmatch(os.path.basename(str(path)))
    return int(match[1]) if match else None


def _files_by_number(root: Path) -> dict[int, Path]:
    files = {}
    for path in root.glob("hpc_ckpt_*"):
        number = _number_of(path)
        if number is not None:
            files[number] = path
    return files
