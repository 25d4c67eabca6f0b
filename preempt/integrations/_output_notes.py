"""Notes what a call such as `predict` adds to files, and removes that when the job repeats the call.

Without this, a job that is requeued in the middle of `predict` would append its first rows twice.

Each rank has a JSONL file of notes for each call. Its first line is the `NotedCall`. Each other line is
written before the action that it describes, so a kill never leaves an output that has no note:

    {"path": P, "size": N}   P had N bytes as the call began, or was missing if N is -1. `end` is a checksum.
    {"path": P, "adds": N}   The rank appends N bytes to P.
    {"path": P, "new": true} A writer makes P, perhaps under a name that it will not choose again.
    {"completed": true}      The call has returned.
    {"forget": [P, ...]}     A later start has taken these files back to before this call.

`OutputNotes` writes the notes, and `undo_earlier_call` uses them. Other jobs may append to the same file, so
a file is cut only if the notes account for all that it has gained.
"""

from __future__ import annotations

import builtins
import collections
import contextlib
import dataclasses
import io
import json
import math
import os
import threading
import time
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from preempt._base.log import listed, log
from preempt._base.patches import replaced, wrapped
from preempt._job.state.start import Start

_CHECKED_BYTES = 256
_MISSING = -1
"""The size of a file that does not exist."""


@dataclasses.dataclass(frozen=True)
class NotedCall:
    """Describes one call, so that a later start can recognize it. The fields' names are stored keys."""

    name: str
    """A unique name. Sorting by it puts the calls in the order of time."""
    key: str | None
    number: str
    """With `key`, this is the start of the job in which the call was made."""
    outline: int
    """A hash of what must be equal for one call to repeat another."""
    digest: int
    """A hash that tells apart the calls with the same outline. Random numbers may change it, though."""

    @classmethod
    def new(cls, start: Start, outline: int, digest: int) -> NotedCall:
        return cls(f"{time.time_ns()}-{os.urandom(2).hex()}", start.key, start.number, outline, digest)

    @property
    def start(self) -> Start:
        return Start(self.key, self.number)


class OutputNotes(contextlib.ExitStack):
    """Watches the files that this thread opens to append, from its construction until it is closed."""

    def __init__(self) -> None:
        super().__init__()
        self.early_bytes: collections.Counter[str] = collections.Counter()
        """How much was appended to each file before `begin`, such as a header."""
        self._watched_thread = os.getpid(), threading.get_ident()
        self._files: weakref.WeakSet[Any] = weakref.WeakSet()  # A file that the script drops must close.
        self._known_paths: set[str] = set()
        self._call: tuple[Path, NotedCall] | None = None
        """The file of notes and the call, between `begin` and the end."""
        self._descriptor: int | None = None
        """That of the file of notes. It is opened for the first note."""
        self._notes_new_files = False
        self.callback(self._close)
        self.enter_context(wrapped(builtins, "open", self._open))
        self.enter_context(wrapped(io, "open", self._open))

    def begin(self, folder: Path, call: NotedCall, rank: int) -> None:
        """From now on, note what is written as belonging to `call`. The notes go into `folder`."""
        self._call = folder / f"{call.name}.{rank}.jsonl", call
        for path in self._known_paths:
            self._add_note(path=path, **_size_and_checksum(path), adds=self.early_bytes[path])

    def complete(self) -> None:
        """Note that the call has returned, unless it has written nothing."""
        if self._descriptor is not None:
            self._add_note(completed=True)

    def watch_file(self, file: Any) -> None:
        """Watch an object that is open already, if it is a regular file that is open to append."""
        raw = _raw_file_for_appending(file)
        if raw is None:
            return
        path = os.path.realpath(os.fsdecode(raw.name))
        if os.path.isfile(path) and file not in self._files:
            self._note_size(path)
            self._files.add(file)
            # We patch below the buffers, where bytes really go to the file.
            weak_raw = weakref.ref(raw)
            vars(raw)["write"] = lambda data: self._write(weak_raw(), path, data)
            vars(raw)["seek"] = lambda *where: self._seek(weak_raw(), path, *where)

    def flush(self) -> None:
        """Flush the watched files."""
        for file in self._files:
            if not file.closed:
                file.flush()

    @contextlib.contextmanager
    def noting_new_files(self) -> Iterator[None]:
        """Also note the files that the block creates, so that they can be deleted.

        Use this only around a prediction writer's own code. Elsewhere a new file may be a cache, for example.
        """
        with replaced(self, "_notes_new_files", True), wrapped(torch, "save", self._torch_save):
            yield

    # The patched functions.

    def _open(
        self, original: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **options: Any
    ) -> Any:
        """Wraps `open`, to note a file before it is opened for writing, and to watch it afterwards."""
        is_path = isinstance(file, str | os.PathLike)
        if not is_path or self._watched_thread != (os.getpid(), threading.get_ident()):
            return original(file, mode, *args, **options)
        if "a" in mode:
            self._note_size(os.path.realpath(file))
        elif "r" not in mode:
            self._note_if_new(file)
        opened = original(file, mode, *args, **options)
        self.watch_file(opened)
        return opened

    def _torch_save(
        self, original: Callable[..., None], obj: Any, f: Any, *args: Any, **options: Any
    ) -> None:
        if isinstance(f, str | os.PathLike):  # `torch.save` does not go through Python's `open`.
            self._note_if_new(f)
        original(obj, f, *args, **options)

    def _write(self, raw: Any, path: str, data: Any) -> int:
        self._note_bytes(path, memoryview(data).nbytes)
        return io.FileIO.write(raw, data)

    def _seek(self, raw: Any, path: str, *where: int) -> int:
        """Count a seek forward as a write: NumPy writes through the descriptor, and then seeks to the end."""
        before = raw.tell()
        after = io.FileIO.seek(raw, *where)
        if after > before:
            self._note_bytes(path, after - before)
        return after

    # Writing the notes.

    def _note_size(self, path: str) -> None:
        """Note how long a file is, the first time that we see it."""
        if path not in self._known_paths:
            self._known_paths.add(path)
            self._add_note(path=path, **_size_and_checksum(path))

    def _note_bytes(self, path: str, count: int) -> None:
        if self._call is None:
            self.early_bytes[path] += count
        self._add_note(path=path, adds=count)

    def _note_if_new(self, path: str | os.PathLike[str]) -> None:
        if self._notes_new_files and not os.path.lexists(path):
            self._add_note(path=os.path.realpath(path), size=_MISSING, end=0, new=True)

    def _add_note(self, **entry: Any) -> None:
        """Append one line to this rank's notes. Before `begin`, this does nothing."""
        if self._call is None:
            return
        path, call = self._call
        # If a note is lost, the output has bytes that no note accounts for, and so it will not be cut.
        with contextlib.suppress(OSError):
            if self._descriptor is None:
                path.parent.mkdir(parents=True, exist_ok=True)
                self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
                os.write(self._descriptor, json.dumps(vars(call)).encode())
            os.write(self._descriptor, f"\n{json.dumps(entry)}".encode())

    def _close(self) -> None:
        self._call = None
        self._watched_thread = (0, 0)  # A library may keep the patched `open` that it has imported.
        if self._descriptor is not None:
            os.close(self._descriptor)


def _raw_file_for_appending(file: Any) -> Any:
    """Return the `FileIO` below an object that was opened by its path to append, or else None."""
    is_a_file = issubclass(type(file), io.TextIOWrapper | io.BufferedIOBase | io.FileIO)
    if not is_a_file or file.closed:
        return None
    buffer = getattr(file, "buffer", file)
    raw = getattr(buffer, "raw", buffer)
    if not isinstance(raw, io.FileIO) or "a" not in raw.mode:
        return None
    if isinstance(raw.name, int):  # It was opened from a descriptor.
        return None
    return raw


# Using the notes.


@dataclasses.dataclass
class _EarlierCall:
    """What all ranks together have noted of one call. The collections are by the outputs' paths."""

    call: NotedCall
    note_files: list[Path] = dataclasses.field(default_factory=list)
    sizes: dict[str, int] = dataclasses.field(default_factory=dict)
    """The size that each output had as the call began."""
    checksums: dict[str, int] = dataclasses.field(default_factory=dict)
    added: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    new: set[str] = dataclasses.field(default_factory=set)
    forgotten: set[str] = dataclasses.field(default_factory=set)
    """The outputs from which this call's bytes have been removed already."""
    completed: bool = False

    def add(self, entry: dict[str, Any]) -> None:
        """Take in one line of some rank's notes."""
        path = entry.get("path", "")
        # The rank that came first has seen the smallest size, and that is the size before the call.
        if "size" in entry and entry["size"] < self.sizes.get(path, math.inf):
            self.sizes[path] = entry["size"]
            self.checksums[path] = entry["end"]
        if entry.get("new"):
            self.new.add(path)
        self.added[path] += entry.get("adds", 0)
        self.forgotten.update(entry.get("forget", ()))
        if "completed" in entry:
            self.completed = True


def undo_earlier_call(folder: Path, call: NotedCall, early_bytes: Mapping[str, int]) -> None:
    """If `call` repeats a call of an earlier start, put the files back as they were before that one.

    Only rank 0 calls this, and no rank may write meanwhile. `early_bytes` is the sum over all ranks.
    """
    earlier_calls = [each for each in _read_calls(folder) if call.start.follows(each.call.start)]
    repeated = _find_repeated(call, earlier_calls)
    if repeated is None:
        return
    # The calls that followed it will run again too, and may have appended to the same files.
    following = [each for each in earlier_calls if each.call.name > repeated.call.name]
    restored = []
    for path in repeated.sizes:
        if _restore_output(path, repeated, following, early_bytes.get(path, 0)):
            restored.append(path)
    for other in following:
        if other.sizes.keys() & restored:
            with other.note_files[0].open("r+") as file:  # With "a", we would take it for an output.
                file.seek(0, os.SEEK_END)
                file.write(f"\n{json.dumps({'forget': restored})}")
    for note_file in repeated.note_files:
        note_file.unlink(missing_ok=True)
    if restored:
        log.info(
            "an earlier start of this job has made the same call, so what it wrote then is taken back: %s",
            listed(restored),
        )


def _restore_output(
    path: str, repeated: _EarlierCall, following: list[_EarlierCall], early_bytes: int
) -> bool:
    """Cut or delete one output if that is safe, and return whether it was."""
    old_size = repeated.sizes[path]
    size = _size(path)
    if path in repeated.forgotten or size <= old_size:
        return False
    if _checksum_of_end(path, old_size) != repeated.checksums[path]:  # The script has begun the file anew.
        return False
    noted_bytes = sum(each.added[path] for each in (repeated, *following) if path not in each.forgotten)
    gained_bytes = size - max(old_size, 0)
    if path not in repeated.new and gained_bytes > noted_bytes + early_bytes:
        log.warning(
            "%s has also been written by others, so it keeps what this job's earlier start has added, "
            "and gets those rows again. Give each job a file of its own.",
            path,
        )
        return False
    if old_size == _MISSING:
        os.unlink(path)
    else:
        os.truncate(path, old_size)
    return True


def _find_repeated(call: NotedCall, earlier_calls: list[_EarlierCall]) -> _EarlierCall | None:
    """Return the earlier call that `call` repeats, if there is one."""
    same_outline = [each for each in earlier_calls if each.call.outline == call.outline]
    candidates = [each for each in same_outline if each.call.digest == call.digest]
    if not candidates:
        # A completed call with another digest may be one that the script now skips, so its rows must stay.
        candidates = [each for each in same_outline if not each.completed]
    if not candidates:
        return None
    # Take the first call of the latest start. Older calls are left from a start that had come further.
    latest_start = candidates[-1].call.number
    return next(each for each in candidates if each.call.number == latest_start)


def _read_calls(folder: Path) -> list[_EarlierCall]:
    """Return the calls that have notes in `folder`, oldest first."""
    calls: dict[str, _EarlierCall] = {}
    for path in sorted(folder.glob("*.jsonl")):
        entries = _read_entries(path)
        if not entries or "outline" not in entries[0]:
            continue
        header, *notes = entries
        call = calls.setdefault(header["name"], _EarlierCall(NotedCall(**header)))
        call.note_files.append(path)
        for note in notes:
            call.add(note)
    return list(calls.values())


def _read_entries(path: Path) -> list[Any]:
    """Return the whole lines of one file of notes, parsed."""
    try:
        lines = path.read_bytes().splitlines()
    except FileNotFoundError:  # Another task of the job has just used and deleted it.
        return []
    entries = []
    for line in lines:
        with contextlib.suppress(ValueError):  # A kill has cut the line short.
            entries.append(json.loads(line))
    return entries


def _size_and_checksum(path: str) -> dict[str, int]:
    size = _size(path)
    return {"size": size, "end": _checksum_of_end(path, size)}


def _checksum_of_end(path: str, size: int) -> int:
    """Return a checksum of the last bytes before the offset `size`, or 0 if they cannot be read."""
    if size <= 0:
        return 0
    with contextlib.suppress(OSError), io.FileIO(path) as file:
        count = min(size, _CHECKED_BYTES)
        return zlib.crc32(os.pread(file.fileno(), count, size - count))
    return 0


def _size(path: str) -> int:
    try:
        return os.path.getsize(path)
    except (FileNotFoundError, NotADirectoryError):
        return _MISSING
