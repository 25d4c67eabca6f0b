"""Makes a resumed run find the files of `ModelCheckpoint` in its `dirpath` as they were at the save.

Two things stand in the way of that.

The `dirpath` may differ in each attempt, as it does under Hydra, and Lightning then forgets its best scores.
So we bring the files to the new folder, and translate the paths in the callback's state. The files of an
unfinished training are moved. Those of a finished one are a result, so they also stay where they are.

After a kill, the folder has *stale* files, from the steps that were lost. Lightning would write `-v1` files
beside them, and would never update `last.ckpt` again. So we let it replace them. Other runs may share the
folder, so a file counts as stale only if this run has noted that it wrote it.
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
from preempt.integrations._backups import FileBackups, link_or_copy, remove
from preempt.integrations._lightning import private
from preempt.integrations._notes import read_note, write_note

NOTE = "lightning-files.json"


class CheckpointFiles(contextlib.ExitStack):
    """The files of a trainer's `ModelCheckpoint`s. Every rank has one, but only rank 0 touches files.

    A path that is a `str` is spelled as the callback spells it. A `Path` has been through `_absolute`.
    """

    def __init__(self, trainer: Any, attempt: Attempt, saved: dict[str, Any]) -> None:
        """`saved` is what `capture` has returned for the loaded checkpoint, or is empty."""
        super().__init__()
        self._trainer = trainer
        self._attempt = attempt
        self._saved = saved
        self._callbacks = _model_checkpoints(trainer)
        self._saved_ids: dict[str, dict[str, str]] = saved.get("ids", {})
        """The backup id of each file, by the callback's `state_key` and then by path."""
        all_ids = [file_id for ids in self._saved_ids.values() for file_id in ids.values()]
        self._backups = FileBackups(attempt, all_ids)
        self._new_paths: dict[str, dict[str, str]] = {}
        """For each callback that has been restored, what the paths in its state have become."""
        self._written: dict[str, set[str]] = collections.defaultdict(set)
        """Each callback's files. Its own state does not list them all if it has no `monitor`."""
        self._stale: dict[Path, int] = {}
        """The files that a killed attempt has written, and at which step."""
        self._claimed: dict[Path, int] = {}
        """The same for this attempt. These are the next attempt's stale files if this one is killed."""
        if trainer.is_global_zero:
            noted = read_note(attempt.dir / NOTE).get("steps", {})
            self._stale = {_absolute(path): step for path, step in noted.items()}

    # Resuming.

    def follow_dirpaths(self) -> None:
        """Have each callback's files brought to its `dirpath`. Call this before Lightning loads."""
        for callback in self._callbacks:
            self.enter_context(wrapped(callback, "load_state_dict", functools.partial(self._load, callback)))

    def ignore_saved(self) -> None:
        """Call this if Lightning loads another checkpoint than ours. The files then stay as they are now."""
        self._saved = {}
        self._saved_ids = {}

    def translate_attributes(self) -> None:
        """Translate the paths in the attributes outside `state_dict`. Call this when all is restored."""
        for callback in self._callbacks:
            new_paths = self._new_paths.get(callback.state_key, {})
            for name, value in list(vars(callback).items()):
                if isinstance(value, str) or name == "best_k_models":
                    setattr(callback, name, _translate(value, new_paths))

    def _load(self, callback: Any, original: Callable[[dict[str, Any]], None], state: dict[str, Any]) -> None:
        """Wraps a callback's `load_state_dict`. The first call is collective, and has the state of rank 0."""
        key = callback.state_key
        if key not in self._new_paths:
            new_paths = self._bring_all(callback, state) if self._trainer.is_global_zero else None
            self._new_paths[key] = self._trainer.strategy.broadcast(new_paths)
        original(_translate(state, self._new_paths[key]))

    def _bring_all(self, callback: Any, state: dict[str, Any]) -> dict[str, str]:
        """Bring the files that `state` refers to into the callback's folder. Returns their new paths."""
        old_dir = str(state.get("dirpath", callback.dirpath))
        new_dir = str(callback.dirpath)
        new_paths = {old_dir: new_dir}
        if not (_is_local(old_dir) and _is_local(new_dir)):
            return new_paths
        ids = self._saved_ids.get(callback.state_key, {})
        for path in sorted({*ids, *_paths_in(state)}):
            if not Path(path).is_relative_to(old_dir):
                continue  # It is from the script's `ckpt_path`, and so belongs to another training.
            old = _absolute(os.path.join(self._saved.get("cwd", ""), path))
            wanted = os.path.join(new_dir, os.path.relpath(path, old_dir))
            link_target = self._saved.get("links", {}).get(path)
            if link_target:
                new_paths[path] = self._bring_link(old, wanted, link_target)
            else:
                new_paths[path] = self._bring_file(old, wanted, ids.get(path))
            self._written[callback.state_key].add(new_paths[path])
        best = new_paths.get(state.get("best_model_path", ""))
        if best is not None and not os.path.exists(best):
            log.warning(
                "%s, the best model so far, is gone, so it cannot be loaded after training. "
                "Keep ModelCheckpoint's dirpath on a disk that all nodes share.",
                state["best_model_path"],
            )
        return new_paths

    def _bring_file(self, old: Path, wanted: str, saved_id: str | None) -> str:
        """Put the file that was at `old` at the path `wanted`, or beside it, and return its new path."""
        source = self._backups.find(old, saved_id)
        if source is None:  # The user has deleted it, or has moved it along with the whole project.
            return wanted
        if source == _absolute(wanted):
            self._backups.identify(source, saved_id)
            return wanted
        path = next(name for name in _versioned_names(wanted) if self._is_free(_absolute(name), source))
        target = _absolute(path)
        if target in self._stale or not target.exists():
            self._claim(target, self._saved.get("step", 0))
            remove(target)
            link_or_copy(source, target)
        # The target may be a hard link to the source. With an id, it is renamed before anything overwrites
        # it.
        self._backups.identify(target)
        if source == old and self._may_move_files():
            self._backups.identify(old, saved_id)
            self._backups.set_aside(old)
        return path

    def _bring_link(self, old: Path, wanted: str, link_target: str) -> str:
        """The same for the symbolic link that `save_last="link"` makes."""

        def is_free(path: str) -> bool:
            if os.path.islink(path) and os.readlink(path) == link_target:
                return True
            return _absolute(path) in {old, *self._stale} or not os.path.lexists(path)

        if old.is_symlink() and self._may_move_files():
            old.unlink()
        path = next(name for name in _versioned_names(wanted) if is_free(name))
        self._claim(_absolute(path), self._saved["step"])
        remove(Path(path))
        os.makedirs(os.path.dirname(path), exist_ok=True)
        os.symlink(link_target, path)
        return path

    def _is_free(self, target: Path, source: Path) -> bool:
        """Return whether `source` can take the name `target` without replacing another run's file."""
        if target in self._stale or not target.exists():
            return True
        return _have_same_content(source, target)

    def _may_move_files(self) -> bool:
        """Files are only copied if the run has finished, or if its folder is a copy of another run's."""
        is_original = self._saved.get("run_dir") == os.path.realpath(self._attempt.dir)
        return is_original and not self._saved["final"]

    # Training.

    def begin(self, step: int) -> None:
        """Start to follow what the callbacks write. Call this once Lightning has restored them to `step`."""
        if not self._callbacks:
            return
        in_use = {_absolute(self._trainer.ckpt_path or "")}
        for callback in self._callbacks:
            in_use.update(map(_absolute, self._paths_of(callback)))
        self._stale = {path: at for path, at in self._stale.items() if at >= step and path not in in_use}
        self.push(self._end)
        for callback in self._callbacks:
            self.enter_context(wrapped(callback, "file_exists", self._exists))
            write = functools.partial(self._write, callback)
            delete = functools.partial(self._delete, callback)
            self.enter_context(private.wrap_checkpoint_files(callback, write, delete))

    def capture(self, *, final: bool) -> dict[str, Any]:
        """Return what our checkpoint must store of the files. The keys are stored."""
        if not (self._callbacks and self._trainer.is_global_zero):
            return {}
        step = self._trainer.global_step
        self._delete_stale(before_step=step + 1 if final else step)
        paths_by_key = {callback.state_key: self._paths_of(callback) for callback in self._callbacks}
        all_paths = set().union(*paths_by_key.values())
        ids = self._backups.begin_save(map(_absolute, all_paths))
        ids_by_key = {}
        for key, paths in paths_by_key.items():
            ids_by_key[key] = {path: ids[_absolute(path)] for path in paths}
        return {
            "step": step,
            "final": final,
            "cwd": os.getcwd(),
            "run_dir": os.path.realpath(self._attempt.dir),
            "ids": ids_by_key,
            "links": {path: os.readlink(path) for path in all_paths if os.path.islink(path)},
        }

    def _paths_of(self, callback: Any) -> set[str]:
        """Return the paths of the local files that a callback has now."""
        paths = _paths_in(callback.state_dict()) | self._written[callback.state_key]
        return {path for path in paths if _is_local(path)}

    def _exists(self, original: Callable[..., bool], filepath: Any, *args: Any, **kwargs: Any) -> bool:
        """Collective: tell Lightning that a stale file does not exist, so that it uses that name again."""
        is_stale = self._trainer.strategy.broadcast(_absolute(filepath) in self._stale)  # Only rank 0 knows.
        if not is_stale and original(filepath, *args, **kwargs):
            return True
        self._claim(_absolute(filepath), self._trainer.global_step)  # A link does not come to `_write`.
        return False

    def _write(self, callback: Any, original: Callable[..., None], trainer: Any, filepath: Any) -> None:
        """Collective: let a callback write a file, after backing up the one that it replaces."""
        path = _absolute(filepath)
        self._claim(path, trainer.global_step)
        self._written[callback.state_key].add(str(filepath))
        backup = self._backups.set_aside(path)
        trainer.strategy.barrier()  # The other ranks may write their shards into that folder.
        try:
            original(trainer, filepath)
        except BaseException:
            if backup is not None:
                self._backups.put_back(backup, path)
            raise

    def _delete(self, callback: Any, original: Callable[..., None], trainer: Any, filepath: Any) -> None:
        """Let a callback delete a file, after backing it up."""
        path = _absolute(filepath)
        self._written[callback.state_key].discard(str(filepath))
        self._backups.set_aside(path)
        with contextlib.suppress(FileNotFoundError):  # A custom `CheckpointIO` may have more to delete.
            original(trainer, filepath)
        if path in self._claimed:  # Another run may take the name now.
            del self._claimed[path]
            self._update_note()

    def _delete_stale(self, before_step: int) -> None:
        """Delete the stale files whose steps training has passed again without replacing them."""
        passed = [path for path, step in self._stale.items() if step < before_step]
        if not passed:
            return
        for path in passed:
            with contextlib.suppress(OSError):
                remove(path)
            del self._stale[path]
        self._update_note()

    def _claim(self, path: Path, step: int) -> None:
        """Note that this attempt is about to write `path`."""
        self._stale.pop(path, None)
        self._claimed[path] = step
        self._update_note()

    def _update_note(self) -> None:
        """Tell the next attempt which files are stale if this one is killed now."""
        if self._trainer.is_global_zero:
            steps = {str(path): step for path, step in (self._stale | self._claimed).items()}
            write_note(self._attempt.dir / NOTE, steps=steps)

    def _end(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        """Clean up as the fit ends. After a failure the note stays, since the last steps are lost."""
        if self._trainer.is_global_zero:
            self._backups.prune()
        every_step_is_saved = error is None or isinstance(error, Preempted)
        if self._claimed and every_step_is_saved:
            self._claimed.clear()
            self._update_note()


def follow_moved_file(trainer: Any, checkpoint: dict[str, Any]) -> None:
    """Translate the paths inside a file that we have moved, as Lightning loads it for `ckpt_path="best"`.

    Lightning takes `best_model_path` from that file, and it would point into the old folder.
    """
    states = checkpoint.get("callbacks", {})
    loaded = str(trainer.ckpt_path)
    callbacks = _model_checkpoints(trainer)
    a_callback_lists_it = any(loaded in _paths_in(callback.state_dict()) for callback in callbacks)
    for callback in callbacks:
        state = states.get(callback.state_key, {})
        old_dir = state.get("dirpath")
        new_dir = callback.dirpath
        if old_dir in (None, new_dir):
            continue
        inside = [path for path in _paths_in(state) if Path(path).is_relative_to(old_dir)]
        new_paths = {path: os.path.join(new_dir, os.path.relpath(path, old_dir)) for path in inside}
        if loaded == callback.best_model_path:  # It may have got a `-v1` when it was moved.
            new_paths[state["best_model_path"]] = loaded
        if a_callback_lists_it or _absolute(loaded) in map(_absolute, new_paths.values()):
            states[callback.state_key] = _translate(state, {**new_paths, str(old_dir): new_dir})


def _model_checkpoints(trainer: Any) -> list[Any]:
    callback_class = private.package(trainer).callbacks.ModelCheckpoint
    return [callback for callback in trainer.checkpoint_callbacks if isinstance(callback, callback_class)]


def _paths_in(state: dict[str, Any]) -> set[str]:
    """Return the files that the state of a `ModelCheckpoint` names."""
    paths = (*state.get("best_k_models", ()), state.get("best_model_path"), state.get("last_model_path"))
    return {str(path) for path in paths if path}


def _translate(value: Any, new_paths: dict[str, str]) -> Any:
    """Return `value` with each old path replaced by its new one, also in the keys and values of dicts."""
    if isinstance(value, dict):
        return {_translate(key, new_paths): _translate(item, new_paths) for key, item in value.items()}
    if isinstance(value, str | Path):
        return new_paths.get(str(value), value)
    return value


def _versioned_names(path: str) -> Iterator[str]:
    """Yield the names that Lightning tries in turn: `path`, then with `-v1`, `-v2` and so on."""
    yield path
    stem, extension = os.path.splitext(path)
    for number in itertools.count(1):
        yield f"{stem}-v{number}{extension}"


def _have_same_content(one: Path, other: Path) -> bool:
    """Return whether `other` equals the file `one`, or has all files of the folder `one`."""
    if one.is_dir():
        return all(_have_same_content(part, other / part.name) for part in one.iterdir())
    return other.is_file() and filecmp.cmp(one, other)


def _absolute(path: str | Path) -> Path:
    """Resolve the links among a path's folders. The file itself is not resolved, since it may be a link."""
    folder, name = os.path.split(path)
    return Path(os.path.realpath(folder), name)


def _is_local(path: str) -> bool:
    return "://" not in path
