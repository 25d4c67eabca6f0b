"""The names of `ModelCheckpoint`'s files, where a run does some steps a second time.

After a death without a save, it would find the files of the lost steps in its way, and write `-v1` files
beside them. `last.ckpt` would then stay stale for good. Other runs may share the folder, so a name is
used again only if this run has noted that it took it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from preempt._run.files import read_json, write_json
from preempt.errors import Preempted
from preempt.integrations._lightning import private
from preempt.integrations._patches import wrapped

NOTE = "lightning-files.json"


@contextlib.contextmanager
def reusing_lost_names(trainer: Any, run_dir: Path, resumed_at: int) -> Iterator[None]:
    """Collective, once Lightning has restored its callbacks."""
    kind = private.package(trainer).callbacks.ModelCheckpoint
    callbacks = [each for each in trainer.checkpoint_callbacks if isinstance(each, kind)]
    if not callbacks:
        yield
        return
    noted = read_json(run_dir / NOTE) if trainer.is_global_zero else None
    steps: dict[str, int] = trainer.strategy.broadcast(noted["steps"] if noted else {})
    kept = {
        p for each in callbacks for p in (*each.best_k_models, each.best_model_path, each.last_model_path)
    }
    lost = {path: step for path, step in steps.items() if step >= resumed_at and path not in kept}
    taken: dict[str, int] = {}

    def note() -> None:
        if trainer.is_global_zero:
            with contextlib.suppress(OSError):  # It costs a `-v1` at most.
                write_json(run_dir / NOTE, {"format": 1, "steps": lost | taken})

    def is_taken(exists: Callable[..., bool], filepath: Any, *args: Any, **kwargs: Any) -> bool:
        if lost.pop(str(filepath), None) is None and exists(filepath, *args, **kwargs):
            return True
        taken[str(filepath)] = trainer.global_step
        note()
        return False

    def forget_if_saved(_kind: object, error: BaseException | None, _traceback: object) -> None:
        if taken and (error is None or isinstance(error, Preempted)):  # Every step is saved.
            taken.clear()
            note()

    with contextlib.ExitStack() as undo:
        undo.push(forget_if_saved)
        for callback in callbacks:
            undo.enter_context(wrapped(callback, "file_exists", is_taken))
        yield
