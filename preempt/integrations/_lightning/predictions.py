"""Lets a `predict` run again after a requeue, by first removing what it had written in the earlier start.

Skipping the batches that were written would not do. A writer may open its file with "w" at the start, and
`predict` must return all predictions anyway. So all batches run again, and `_output_notes` puts the files
back as they were before the first batch.

That is right only if the call repeats the earlier one. A script may skip finished work by itself, and must
then keep its rows. So we describe each call by two hashes:

- Its *outline* covers the script, the lengths of its data, and what its writers count or list as done.
- Its *digest* covers the script's arguments, the paths in its writers, its weights and its first batch.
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
from preempt._checkpoint.encoding.codec import local_part
from preempt._checkpoint.encoding.digests import stable_digest
from preempt._job.state import identity
from preempt._job.state.job import current_job
from preempt._job.state.start import Start
from preempt._run import run_dir
from preempt._script.identity import settings
from preempt._script.state import checksums
from preempt.integrations._lightning import private
from preempt.integrations._output_notes import NotedCall, OutputNotes, undo_earlier_call

FOLDER = ".preempt-predictions"
"""The folder of the notes, inside the job's folder."""
_SAMPLE_SIZE = 16
"""The digest reads this many tensors from each end of the model, and this many values from each tensor."""
_PROGRESS_TYPES = (int, list, set, dict)
"""The types in which a writer may keep track of finished work."""


class Predictions:
    """One rank's part of one `predict`. As soon as it is made, it watches the files that are opened."""

    def __init__(self, trainer: Any, folder: Path, start: Start) -> None:
        self._trainer = trainer
        self._folder = folder
        self._start = start
        writer_class = private.package(trainer).callbacks.BasePredictionWriter
        self._writers = [callback for callback in trainer.callbacks if isinstance(callback, writer_class)]
        self._has_begun = False
        self._patches = contextlib.ExitStack()
        self._notes = self._patches.enter_context(OutputNotes())
        for writer in self._writers:
            for method in ("write_on_batch_end", "write_on_epoch_end"):
                self._patches.enter_context(wrapped(writer, method, self._write))
        self._watch_open_files()

    @classmethod
    def of(cls, trainer: Any) -> Predictions | None:
        """Begin to watch a `predict`. Returns None if nothing will start this job again."""
        job = current_job()
        if RunContext.current().dry_run:
            return None
        job_folder = identity.job_folder(job)
        if job_folder is None:
            return None
        return cls(trainer, job_folder / FOLDER, identity.this_start(job))

    def begin(self, batch: Any) -> None:
        """Undo the call that this one repeats, if any. Call this before each batch.

        Only the first call does anything, and that one is collective.
        """
        if self._has_begun:
            return
        self._has_begun = True
        trainer = self._trainer
        self._watch_open_files()
        self._notes.flush()
        early_bytes = [self._notes.early_bytes] * trainer.world_size
        if trainer.world_size > 1 and dist.is_initialized():
            # Between this collective and the broadcast, no rank writes, so rank 0 can cut the files.
            dist.all_gather_object(early_bytes, self._notes.early_bytes)
        call = None
        if trainer.is_global_zero:
            call = NotedCall.new(self._start, self._outline(), self._digest(batch))
            undo_earlier_call(self._folder, call, sum(early_bytes, collections.Counter()))
        self._notes.begin(self._folder, trainer.strategy.broadcast(call), trainer.global_rank)

    def end(self, *, completed: bool) -> None:
        """Stop watching. `completed` says that `predict` returns, and does not raise."""
        with self._patches:
            self._notes.flush()
            if completed:
                self._notes.complete()

    def _write(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with self._notes.noting_new_files():
            original(*args, **kwargs)

    def _watch_open_files(self) -> None:
        """Find the files in the attributes of the callbacks and the module, and in the dicts among those."""
        for owner in (*self._trainer.callbacks, self._trainer.lightning_module):
            for attribute in vars(owner).values():
                candidates = attribute.values() if type(attribute) is dict else [attribute]
                for candidate in candidates:
                    self._notes.watch_file(candidate)

    def _outline(self) -> int:
        """Return a hash of what must be equal for this call to repeat an earlier one."""
        trainer = self._trainer
        lengths = []
        apply_to_collection(
            trainer.predict_dataloaders, DataLoader, lambda loader: lengths.append(_dataset_length(loader))
        )
        progress = [_counts(vars(writer), _PROGRESS_TYPES) for writer in self._writers]
        progress += [_counts(settings.read_by_methods(writer), _PROGRESS_TYPES) for writer in self._writers]
        progress.append(_counts(vars(trainer.lightning_module), (set,)))
        task = os.environ.get("SLURM_PROCID"), run_dir.number_in_sweep(RunContext.current().sweep)
        return stable_digest([run_dir.script(), task, lengths, progress])

    def _digest(self, batch: Any) -> int:
        """Return a hash of what tells this call from others with the same outline."""
        weights = list(self._trainer.lightning_module.parameters())
        samples = []
        for weight in (*weights[:_SAMPLE_SIZE], *weights[-_SAMPLE_SIZE:]):
            if checksums.has_data(weight):
                samples.append(local_part(weight.detach()).flatten()[:_SAMPLE_SIZE])
        paths = []
        for writer in self._writers:
            paths += [str(value) for value in vars(writer).values() if isinstance(value, str | os.PathLike)]
        batch_fields = getattr(
            batch, "__dict__", None
        )  # The digest does not look into a class of the user's.
        return stable_digest([sys.argv[1:], paths, samples, batch, batch_fields])


def _dataset_length(loader: DataLoader[Any]) -> int | None:
    with contextlib.suppress(TypeError, NotImplementedError):
        return len(loader.dataset)  # type: ignore[arg-type]
    return None


def _counts(variables: Mapping[str, Any], types: tuple[type, ...]) -> dict[str, int]:
    """For the variables of these types, return the value of each number and the length of each container."""
    chosen: dict[str, Any] = {name: value for name, value in variables.items() if isinstance(value, types)}
    return {name: len(value) if isinstance(value, Sized) else int(value) for name, value in chosen.items()}
