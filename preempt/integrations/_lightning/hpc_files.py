"""Lightning's `hpc_ckpt_N.ckpt` files, and which training wrote each.

Lightning loads the one with the highest number in `default_root_dir`, whoever wrote it, and in `test` too.
The jobs of a sweep often share that folder. So each file that we write has a hidden folder beside it, which
reserves its number, stages it, and names its owner.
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
from preempt._job.state import run_dir
from preempt._run import steady
from preempt.integrations._lightning import file, private

_NAME = re.compile(r"hpc_ckpt_(\d+)\.ckpt")
_OWNER = "owner.json"
_fits: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)


@dataclasses.dataclass(frozen=True)
class Owner:
    """The fields' names are stored keys."""

    job: str
    fit: int
    """Numbers the calls of `fit` that share a `default_root_dir`."""
    command: str
    """Stands for the script and its arguments, without the dates and node names in those."""

    @classmethod
    def of_next_fit(cls, job: str, trainer: Any) -> Owner:
        command = run_dir.derived_name("", map(steady.part_of, sys.argv[1:]))
        return cls(job, next(_fits[trainer.default_root_dir]), command)

    @classmethod
    def of_file(cls, path: object) -> Owner | None:
        found = _NAME.fullmatch(os.path.basename(str(path)))
        stored = found and read_json(_staging(Path(str(path)).parent, int(found[1])) / _OWNER)
        return cls(stored["job"], stored["fit"], stored["command"]) if stored else None

    def is_in_submission_of(self, job: str) -> bool:
        """Whether it is that job, or another task of its array."""
        return self.job.partition("_")[0] == job.partition("_")[0]


def is_hpc_file(path: object) -> bool:
    return _NAME.fullmatch(os.path.basename(str(path))) is not None


def newest_of(owner: Owner, trainer: Any) -> Path | None:
    files = _numbered(Path(trainer.default_root_dir))
    return next((files[n] for n in sorted(files, reverse=True) if Owner.of_file(files[n]) == owner), None)


def write(trainer: Any, owner: Owner) -> str:
    """Collective: write the next HPC checkpoint, and return its path."""
    strategy = trainer.strategy
    if "://" in trainer.default_root_dir:  # An object store, which has no rename and needs none.
        path: str = strategy.broadcast(private.next_hpc_file(trainer))
        trainer.save_checkpoint(path)
        return path
    root = Path(trainer.default_root_dir)
    number = strategy.broadcast(_reserve(root, owner) if trainer.is_global_zero else None)
    staging, target = _staging(root, number), root / f"hpc_ckpt_{number}.ckpt"
    # Lightning's own write ends in a copy from the temporary folder, which a kill can cut short.
    file.write_through_trainer(trainer, staging)
    if trainer.is_global_zero:
        (staging / file.NAME).rename(target)
    strategy.barrier()
    return str(target)


def _reserve(root: Path, owner: Owner) -> int:
    number = max(_numbered(root), default=0)
    while True:
        number += 1
        try:
            _staging(root, number).mkdir(parents=True)
        except FileExistsError:
            continue
        write_json(_staging(root, number) / _OWNER, vars(owner))
        return number


def _staging(root: Path, number: int) -> Path:
    return root / f".hpc-{number}"  # Lightning would take any name with "ckpt_" in it for a checkpoint.


def _numbered(root: Path) -> dict[int, Path]:
    return {int(found[1]): path for path in root.glob("hpc_ckpt_*") if (found := _NAME.fullmatch(path.name))}
