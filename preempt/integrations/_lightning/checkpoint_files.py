"""The files of `ModelCheckpoint`. A resumed run finds them in its `dirpath` as they were at the save.

The `dirpath` may differ in each attempt, as under Hydra, and Lightning then forgets its best scores. So we
bring the files to the new folder, and translate the paths in the callback's state. The files of an
unfinished training are moved. Those of a finished one are a result, so they also stay where they are.

After a kill, the files of the lost steps are in the way: Lightning would write `-v1` files beside them, and
`last.ckpt` would stay stale for good. Other runs may share the folder, so a file is replaced or deleted only
if this run has noted that it wrote it.
"""

from __future__ import annotations

import collections
import contextlib
import filecmp
import functools
import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from preempt._base.log import log
from preempt._base.patches import wrapped
from preempt._training.attempt import Attempt
from preempt.errors import Preempted
from preempt.integrations._lightning import private
from preempt.integrations._notes import read_note, write_note
from preempt.integrations._spares import Spares, duplicate, remove

NOTE = "lightning-files.json"


class CheckpointFiles(contextlib.ExitStack):
    """Every rank has one, but only rank 0 touches files. `saved` is from `capture`, or empty."""

    def __init__(self, trainer: Any, attempt: Attempt, saved: dict[str, Any]) -> None:
        super().__init__()
        self._trainer, self._attempt, self._saved = trainer, attempt, saved
        self._callbacks = _model_checkpoints(trainer)
        self._saved_ids: dict[str, dict[str, str]] = saved.get("ids", {})
        self._spares = Spares(attempt, (each for ids in self._saved_ids.values() for each in ids.values()))
        self._new_paths: dict[str, dict[str, str]] = {}
        """For each callback that has been restored, what the paths in its state have become."""
        self._written: dict[str, set[str]] = collections.defaultdict(set)
        """Each callback's files. Its state does not list them all if it has no `monitor`."""
        noted = read_note(attempt.dir / NOTE).get("steps", {}) if trainer.is_global_zero else {}
        self._lost: dict[Path, int] = {_absolute(path): step for path, step in noted.items()}
        """What a killed attempt has written, and at which step."""
        self._taken: dict[Path, int] = {}
        """The same for this attempt."""

    # Resuming.

    def follow_dirpaths(self) -> None:
        """Call this if the run has a checkpoint, before Lightning loads it."""
        for callback in self._callbacks:
            self.enter_context(wrapped(callback, "load_state_dict", functools.partial(self._load, callback)))

    def ignore_save(self) -> None:
        """Lightning loads a later checkpoint of its own, to which the files belong as they are now."""
        self._saved, self._saved_ids = {}, {}

    def translate_attributes(self) -> None:
        """Call this when all is restored, since the attributes outside `state_dict` hold paths too."""
        for callback in self._callbacks:
            new_paths = self._new_paths.get(callback.state_key, {})
            for name, value in list(vars(callback).items()):
                if isinstance(value, str) or name == "best_k_models":
                    setattr(callback, name, _translate(value, new_paths))

    def _load(self, callback: Any, load: Callable[[dict[str, Any]], None], state: dict[str, Any]) -> None:
        """Collective the first time, when all ranks have rank 0's state."""
        key = callback.state_key
        if key not in self._new_paths:
            new_paths = self._bring_all(callback, state) if self._trainer.is_global_zero else None
            self._new_paths[key] = self._trainer.strategy.broadcast(new_paths)
        load(_translate(state, self._new_paths[key]))

    def _bring_all(self, callback: Any, state: dict[str, Any]) -> dict[str, str]:
        old_dir, new_dir = str(state.get("dirpath", callback.dirpath)), str(callback.dirpath)
        new_paths, ids = {old_dir: new_dir}, self._saved_ids.get(callback.state_key, {})
        if not (_is_local(old_dir) and _is_local(new_dir)):
            return new_paths
        # A path outside the folder is from the script's `ckpt_path`, and so another training's.
        for path in sorted(each for each in {*ids, *_listed(state)} if Path(each).is_relative_to(old_dir)):
            old = _absolute(os.path.join(self._saved.get("cwd", ""), path))
            wanted = os.path.join(new_dir, os.path.relpath(path, old_dir))
            if link := self._saved.get("links", {}).get(path):
                new_paths[path] = self._link_again(old, wanted, link)
            else:
                new_paths[path] = self._bring(old, wanted, ids.get(path))
            self._written[callback.state_key].add(new_paths[path])
        best = new_paths.get(state.get("best_model_path", ""))
        if best is not None and not os.path.exists(best):
            log.warning(
                "%s, the best model so far, is gone, so it cannot be loaded after training. "
                "Keep ModelCheckpoint's dirpath on a disk that all nodes share.",
                state["best_model_path"],
            )
        return new_paths

    def _bring(self, old: Path, wanted: str, saved_id: str | None) -> str:
        """Put the file that was at `old` at the path `wanted`, or beside it, and return its new path."""
        source = self._spares.find(old, saved_id)
        if source is None:  # The user has deleted it, or has moved it along with the whole project.
            return wanted
        if source == _absolute(wanted):
            self._spares.identify(source, saved_id)
            return wanted
        path = next(each for each in _versions(wanted) if self._is_free(_absolute(each), source))
        target = _absolute(path)
        if target in self._lost or not target.exists():
            self._take(target, self._saved.get("step", 0))
            remove(target)
            duplicate(source, target)
        self._spares.identify(target)  # It may share its data with the source, so nothing may write into it.
        if source == old and self._moves_files():
            self._spares.identify(old, saved_id)
            self._spares.set_aside(old)
        return path

    def _link_again(self, old: Path, wanted: str, link: str) -> str:
        """For `save_last="link"`."""

        def is_free(path: str) -> bool:
            is_that_link = os.path.islink(path) and os.readlink(path) == link
            return is_that_link or _absolute(path) in {old, *self._lost} or not os.path.lexists(path)

        if old.is_symlink() and self._moves_files():
            old.unlink()
        path = next(filter(is_free, _versions(wanted)))
        self._take(_absolute(path), self._saved["step"])
        remove(Path(path))
        os.makedirs(os.path.dirname(path), exist_ok=True)
        os.symlink(link, path)
        return path

    def _is_free(self, target: Path, source: Path) -> bool:
        return target in self._lost or not target.exists() or _have_same_content(source, target)

    def _moves_files(self) -> bool:
        """A copy of the run's folder must not take them from the original."""
        is_original = self._saved.get("run_dir") == os.path.realpath(self._attempt.dir)
        return is_original and not self._saved["final"]

    # Training.

    def begin(self, step: int) -> None:
        """Call this once Lightning has restored its callbacks to `step`."""
        if not self._callbacks:
            return
        kept = {_absolute(path) for callback in self._callbacks for path in self._paths(callback)}
        kept.add(_absolute(self._trainer.ckpt_path or ""))
        self._lost = {path: at for path, at in self._lost.items() if at >= step and path not in kept}
        self.push(self._end)
        for callback in self._callbacks:
            self.enter_context(wrapped(callback, "file_exists", self._exists))
            write, delete = (functools.partial(each, callback) for each in (self._write, self._delete))
            self.enter_context(private.wrap_checkpoint_files(callback, write, delete))

    def capture(self, *, final: bool) -> dict[str, Any]:
        if not (self._callbacks and self._trainer.is_global_zero):
            return {}
        step = self._trainer.global_step
        self._delete_lost(before_step=step + 1 if final else step)
        paths = {each.state_key: self._paths(each) for each in self._callbacks}
        every_path = set().union(*paths.values())
        ids = self._spares.begin_save(map(_absolute, every_path))
        return {
            "step": step,
            "final": final,
            "cwd": os.getcwd(),
            "run_dir": os.path.realpath(self._attempt.dir),
            "ids": {key: {path: ids[_absolute(path)] for path in paths[key]} for key in paths},
            "links": {path: os.readlink(path) for path in every_path if os.path.islink(path)},
        }

    def _paths(self, callback: Any) -> set[str]:
        paths = _listed(callback.state_dict()) | self._written[callback.state_key]
        return set(filter(_is_local, paths))

    def _exists(self, exists: Callable[..., bool], filepath: Any, *args: Any, **kwargs: Any) -> bool:
        """Collective. Only rank 0 knows which files are lost."""
        is_lost = self._trainer.strategy.broadcast(_absolute(filepath) in self._lost)
        if not is_lost and exists(filepath, *args, **kwargs):
            return True
        self._take(_absolute(filepath), self._trainer.global_step)  # A link does not come to `_write`.
        return False

    def _write(self, callback: Any, write: Callable[..., None], trainer: Any, filepath: Any) -> None:
        path = _absolute(filepath)
        self._take(path, trainer.global_step)
        self._written[callback.state_key].add(str(filepath))
        spare = self._spares.set_aside(path)
        trainer.strategy.barrier()  # The other ranks may write their shards into that folder.
        try:
            write(trainer, filepath)
        except BaseException:
            if spare is not None:
                self._spares.put_back(spare, path)
            raise

    def _delete(self, callback: Any, delete: Callable[..., None], trainer: Any, filepath: Any) -> None:
        path = _absolute(filepath)
        self._written[callback.state_key].discard(str(filepath))
        self._spares.set_aside(path)
        with contextlib.suppress(FileNotFoundError):  # A custom `CheckpointIO` may have more to delete.
            delete(trainer, filepath)
        if self._taken.pop(path, None) is not None:  # Another run may take the name now.
            self._note()

    def _delete_lost(self, before_step: int) -> None:
        """Those that training has passed again, and has not replaced."""
        if passed := [path for path, step in self._lost.items() if step < before_step]:
            for path in passed:
                with contextlib.suppress(OSError):
                    remove(path)
                del self._lost[path]
            self._note()

    def _take(self, path: Path, step: int) -> None:
        self._lost.pop(path, None)
        self._taken[path] = step
        self._note()

    def _note(self) -> None:
        if self._trainer.is_global_zero:
            steps = {str(path): step for path, step in (self._lost | self._taken).items()}
            write_note(self._attempt.dir / NOTE, steps=steps)

    def _end(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if self._trainer.is_global_zero:
            self._spares.prune()
        if self._taken and (error is None or isinstance(error, Preempted)):  # Every step is saved.
            self._taken.clear()
            self._note()


def follow_moved_file(trainer: Any, checkpoint: dict[str, Any]) -> None:
    """Translate the paths inside a file that we have moved, as Lightning loads it for `ckpt_path="best"`.

    Lightning takes `best_model_path` from there, which would then point into the old folder.
    """
    states, loaded = checkpoint.get("callbacks", {}), str(trainer.ckpt_path)
    callbacks = _model_checkpoints(trainer)
    is_kept = any(loaded in _listed(each.state_dict()) for each in callbacks)
    for callback in callbacks:
        state = states.get(callback.state_key, {})
        old_dir, new_dir = state.get("dirpath"), callback.dirpath
        if old_dir in (None, new_dir):
            continue
        inside = (path for path in _listed(state) if Path(path).is_relative_to(old_dir))
        new_paths = {path: os.path.join(new_dir, os.path.relpath(path, old_dir)) for path in inside}
        if loaded == callback.best_model_path:  # It may have got a `-v1` on its way.
            new_paths[state["best_model_path"]] = loaded
        if is_kept or _absolute(loaded) in map(_absolute, new_paths.values()):
            states[callback.state_key] = _translate(state, {**new_paths, str(old_dir): new_dir})


def _model_checkpoints(trainer: Any) -> list[Any]:
    kind = private.package(trainer).callbacks.ModelCheckpoint
    return [each for each in trainer.checkpoint_callbacks if isinstance(each, kind)]


def _listed(state: dict[str, Any]) -> set[str]:
    paths = (*state.get("best_k_models", ()), state.get("best_model_path"), state.get("last_model_path"))
    return {str(path) for path in paths if path}


def _translate(value: Any, new_paths: dict[str, str]) -> Any:
    if isinstance(value, dict):
        return {_translate(key, new_paths): _translate(each, new_paths) for key, each in value.items()}
    return new_paths.get(str(value), value) if isinstance(value, str | Path) else value


def _versions(path: str) -> Iterator[str]:
    """The names that Lightning tries in turn."""
    yield path
    stem, extension = os.path.splitext(path)
    for number in itertools.count(1):
        yield f"{stem}-v{number}{extension}"


def _have_same_content(one: Path, other: Path) -> bool:
    if one.is_dir():
        return all(_have_same_content(part, other / part.name) for part in one.iterdir())
    return other.is_file() and filecmp.cmp(one, other)


def _absolute(path: str | Path) -> Path:
    """With no links among its folders. The file itself may be one."""
    folder, name = os.path.split(path)
    return Path(os.path.realpath(folder), name)


def _is_local(path: str) -> bool:
    return "://" not in path
