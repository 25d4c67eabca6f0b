"""A `predict` that runs again after a requeue first takes back what it had written in the earlier start.

Skipping the batches that were written would not do: a writer may open its file with "w" at the start, and
`predict` must return all predictions anyway. So all batches run again, and `_output_notes` puts the files
back as they were before the first batch.

That is right only if the call repeats the earlier one. A script may pass over finished work by itself, and
must then keep its rows. So a call is described by its *outline* (the script, the lengths of its data, and
what its writers count or list as done) and by a digest of the script's arguments, the paths in its writers,
its weights and its first batch.
"""

from __future__ import annotations

import collections
import contextlib
import os
import sys
from collections.abc import Callable, Mapping, Sized
from pathlib import Path
from typing import Any

import torch.distributed as dist
from lightning_utilities.core.apply_func import apply_to_collection
from torch.utils.data import DataLoader

from preempt._base.launch_context import RunContext
from preempt._base.patches import wrapped
from preempt._checkpoint.codec import local_part
from preempt._checkpoint.digests import stable_digest
from preempt._job.state import run_dir
from preempt._job.state.job import current_job
from preempt._job.state.start import Start
from preempt._script import fingerprints, settings
from preempt.integrations import _output_notes
from preempt.integrations._lightning import private

FOLDER = ".preempt-predictions"
_WEIGHTS_READ = 16


class Predictions:
    """One rank's part of one `predict`. Making one begins to watch the files that it opens."""

    def __init__(self, trainer: Any, folder: Path, start: Start) -> None:
        self._trainer, self._folder, self._start = trainer, folder, start
        kind = private.package(trainer).callbacks.BasePredictionWriter
        self._writers = [each for each in trainer.callbacks if isinstance(each, kind)]
        self._has_begun = False
        self._patches = contextlib.ExitStack()
        self._notes = self._patches.enter_context(_output_notes.OutputNotes())
        for writer in self._writers:
            for method in ("write_on_batch_end", "write_on_epoch_end"):
                self._patches.enter_context(wrapped(writer, method, self._write))
        self._adopt_open_files()

    @classmethod
    def of(cls, trainer: Any) -> Predictions | None:
        """None if nothing will start this job again."""
        job = current_job()
        folder = None if RunContext.current().dry_run else run_dir.job_folder(job)
        return None if folder is None else cls(trainer, folder / FOLDER, run_dir.this_start(job))

    def begin(self, batch: Any) -> None:
        """Collective the first time, before any batch is written."""
        if self._has_begun:
            return
        self._has_begun, trainer = True, self._trainer
        self._adopt_open_files()
        self._notes.flush()
        early_bytes = [self._notes.early_bytes] * trainer.world_size
        if trainer.world_size > 1 and dist.is_initialized():  # Also, no rank writes until rank 0 is done.
            dist.all_gather_object(early_bytes, self._notes.early_bytes)
        call = None
        if trainer.is_global_zero:
            call = _output_notes.Call.new(self._start, self._outline(), self._digest(batch))
            _output_notes.take_back(self._folder, call, sum(early_bytes, collections.Counter()))
        self._notes.begin(self._folder, trainer.strategy.broadcast(call), trainer.global_rank)

    def end(self, *, completed: bool) -> None:
        with self._patches:
            self._notes.flush()
            if completed:
                self._notes.complete()

    def _write(self, write: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with self._notes.noting_new_files():
            write(*args, **kwargs)

    def _adopt_open_files(self) -> None:
        for owner in (*self._trainer.callbacks, self._trainer.lightning_module):
            for value in vars(owner).values():
                for each in value.values() if type(value) is dict else [value]:
                    self._notes.adopt(each)

    def _outline(self) -> int:
        trainer, lengths = self._trainer, []
        apply_to_collection(
            trainer.predict_dataloaders, DataLoader, lambda each: lengths.append(_length(each))
        )
        done = [_counts(vars(writer), (int, list, set, dict)) for writer in self._writers]
        done += [
            _counts(settings.read_by_methods(writer), (int, list, set, dict)) for writer in self._writers
        ]
        done.append(_counts(vars(trainer.lightning_module), (set,)))
        task = os.environ.get("SLURM_PROCID"), run_dir.number_in_sweep(RunContext.current().sweep)
        return stable_digest([run_dir.script(), task, lengths, done])

    def _digest(self, batch: Any) -> int:
        weights = list(self._trainer.lightning_module.parameters())
        some = [*weights[:_WEIGHTS_READ], *weights[-_WEIGHTS_READ:]]
        parts = [local_part(each.detach()) for each in some if fingerprints.has_data(each)]
        values = [part.flatten()[:_WEIGHTS_READ] for part in parts]
        attributes = [each for writer in self._writers for each in vars(writer).values()]
        names = [str(each) for each in attributes if isinstance(each, str | os.PathLike)]
        fields = getattr(batch, "__dict__", None)  # The digest does not look into a class of the user's.
        return stable_digest([sys.argv[1:], names, values, batch, fields])


def _length(loader: DataLoader[Any]) -> int | None:
    with contextlib.suppress(TypeError, NotImplementedError):
        return len(loader.dataset)  # type: ignore[arg-type]
    return None


def _counts(variables: Mapping[str, Any], kinds: tuple[type, ...]) -> dict[str, int]:
    """The values of the variables that are numbers, and the lengths of the others."""
    found: dict[str, Any] = {name: value for name, value in variables.items() if isinstance(value, kinds)}
    return {name: len(value) if isinstance(value, Sized) else int(value) for name, value in found.items()}
