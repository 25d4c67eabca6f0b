"""Notes what a call such as `predict` adds to files, and takes that back when the job repeats the call.

Each rank has a JSONL file for each call. Its first line describes the call. The other lines are written
ahead of what they tell of, so a kill never leaves an output that has no note:

    {"path": P, "size": N}   P had N bytes as the call began, or was missing if N is -1. `end` is a checksum.
    {"path": P, "adds": N}   The rank appends N bytes to P.
    {"path": P, "new": true} A writer makes P, perhaps under a name that it will not choose again.
    {"completed": true}      The call has returned.
    {"forget": [P, ...]}     A later start has taken these files back to before this call.

Other jobs may append to the same file. So a file is cut only if the notes account for all that it has gained.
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

from preempt._base.log import log
from preempt._base.patches import replaced, wrapped
from preempt._checkpoint.kinds import listed
from preempt._job.state.start import Start

_CHECKED_BYTES = 256
_MISSING = -1
"""The size of a file that does not exist."""


@dataclasses.dataclass(frozen=True)
class Call:
    """The fields' names are stored keys."""

    name: str
    """Sorts the calls by time."""
    key: str | None
    number: str
    """With `key`, the start of the job in which it was made."""
    outline: int
    """A call repeats another only if this is equal."""
    digest: int
    """Tells apart the calls that have one outline. Random numbers may change it, though."""

    @classmethod
    def new(cls, start: Start, outline: int, digest: int) -> Call:
        return cls(f"{time.time_ns()}-{os.urandom(2).hex()}", start.key, start.number, outline, digest)

    @property
    def start(self) -> Start:
        return Start(self.key, self.number)


class OutputNotes(contextlib.ExitStack):
    """Watches the files that this thread opens to append, from its making until it is closed."""

    def __init__(self) -> None:
        super().__init__()
        self.early_bytes: collections.Counter[str] = collections.Counter()
        """What has been appended to each file before `begin`, such as a header."""
        self._caller = os.getpid(), threading.get_ident()
        self._files: weakref.WeakSet[Any] = weakref.WeakSet()  # A file that the script drops must close.
        self._known: set[str] = set()
        self._call: tuple[Path, Call] | None = None
        self._descriptor: int | None = None
        self._notes_new_files = False
        self.callback(self._close)
        self.enter_context(wrapped(builtins, "open", self._open))
        self.enter_context(wrapped(io, "open", self._open))

    def begin(self, folder: Path, call: Call, rank: int) -> None:
        """From now on, what is written belongs to `call`."""
        self._call = folder / f"{call.name}.{rank}.jsonl", call
        for path in self._known:
            self._add(path=path, **_state(path), adds=self.early_bytes[path])

    def complete(self) -> None:
        if self._descriptor is not None:
            self._add(completed=True)

    def adopt(self, file: Any) -> None:
        """Watch this too, if it is a regular file that is open to append."""
        if not issubclass(type(file), io.TextIOWrapper | io.BufferedIOBase | io.FileIO) or file.closed:
            return
        buffer = getattr(file, "buffer", file)
        raw = getattr(buffer, "raw", buffer)
        if not isinstance(raw, io.FileIO) or "a" not in raw.mode or isinstance(raw.name, int):
            return
        path = os.path.realpath(os.fsdecode(raw.name))
        if os.path.isfile(path) and file not in self._files:
            self._note_size(path)
            self._files.add(file)
            own = weakref.ref(raw)
            vars(raw)["write"] = lambda data: self._write(own(), path, data)
            vars(raw)["seek"] = lambda *where: self._seek(own(), path, *where)

    def flush(self) -> None:
        for file in self._files:
            if not file.closed:
                file.flush()

    @contextlib.contextmanager
    def noting_new_files(self) -> Iterator[None]:
        """Only around a writer's own code. Elsewhere a new file may be anything, such as a cache."""
        with replaced(self, "_notes_new_files", True), wrapped(torch, "save", self._torch_save):
            yield

    def _open(self, stock: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
        is_watched = isinstance(file, str | os.PathLike) and self._caller == (
            os.getpid(),
            threading.get_ident(),
        )
        if is_watched and "a" in mode:
            self._note_size(os.path.realpath(file))
        elif is_watched and "r" not in mode:
            self._note_if_new(file)
        opened = stock(file, mode, *args, **options)
        if is_watched:
            self.adopt(opened)
        return opened

    def _torch_save(self, stock: Callable[..., None], obj: Any, f: Any, *args: Any, **options: Any) -> None:
        if isinstance(f, str | os.PathLike):  # It does not go through Python's `open`.
            self._note_if_new(f)
        stock(obj, f, *args, **options)

    def _write(self, raw: Any, path: str, data: Any) -> int:
        self._note_bytes(path, memoryview(data).nbytes)
        return io.FileIO.write(raw, data)

    def _seek(self, raw: Any, path: str, *where: int) -> int:
        """NumPy writes an array through the descriptor, and then seeks to its end."""
        before, after = raw.tell(), io.FileIO.seek(raw, *where)
        if after > before:
            self._note_bytes(path, after - before)
        return after

    def _note_size(self, path: str) -> None:
        if path not in self._known:
            self._known.add(path)
            self._add(path=path, **_state(path))

    def _note_bytes(self, path: str, count: int) -> None:
        if self._call is None:
            self.early_bytes[path] += count
        self._add(path=path, adds=count)

    def _note_if_new(self, path: str | os.PathLike[str]) -> None:
        if self._notes_new_files and not os.path.lexists(path):
            self._add(path=os.path.realpath(path), size=_MISSING, end=0, new=True)

    def _add(self, **entry: Any) -> None:
        if self._call is None:
            return
        path, call = self._call
        with contextlib.suppress(OSError):  # The file then has bytes that no note accounts for, and stays.
            if self._descriptor is None:
                path.parent.mkdir(parents=True, exist_ok=True)
                self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
                os.write(self._descriptor, json.dumps(vars(call)).encode())
            os.write(self._descriptor, f"\n{json.dumps(entry)}".encode())

    def _close(self) -> None:
        self._call, self._caller = None, (0, 0)  # A library may keep the `open` that it has imported.
        if self._descriptor is not None:
            os.close(self._descriptor)


@dataclasses.dataclass
class _EarlierCall:
    """What all ranks have noted."""

    call: Call
    note_files: list[Path] = dataclasses.field(default_factory=list)
    sizes: dict[str, int] = dataclasses.field(default_factory=dict)
    ends: dict[str, int] = dataclasses.field(default_factory=dict)
    added: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    new: set[str] = dataclasses.field(default_factory=set)
    forgotten: set[str] = dataclasses.field(default_factory=set)
    completed: bool = False

    def add(self, entry: dict[str, Any]) -> None:
        path = entry.get("path", "")
        # Of several ranks, the one that came first has seen the least.
        if "size" in entry and entry["size"] < self.sizes.get(path, math.inf):
            self.sizes[path], self.ends[path] = entry["size"], entry["end"]
        if entry.get("new"):
            self.new.add(path)
        self.added[path] += entry.get("adds", 0)
        self.forgotten.update(entry.get("forget", ()))
        self.completed |= "completed" in entry


def take_back(folder: Path, call: Call, early_bytes: Mapping[str, int]) -> None:
    """If `call` repeats one of an earlier start, put that one's files back. No rank may write meanwhile."""
    earlier = [each for each in _read(folder) if call.start.follows(each.call.start)]
    repeated = _repeated(call, earlier)
    if repeated is None:
        return
    # They will run again too, and may have appended to the same files.
    later = [each for each in earlier if each.call.name > repeated.call.name]
    done = []
    for path, size in repeated.sizes.items():
        size_now = _size(path)
        if path in repeated.forgotten or size_now <= size:
            continue
        if _checksum_of_end(path, size) != repeated.ends[path]:  # The script has begun the file anew.
            continue
        added = sum(each.added[path] for each in (repeated, *later) if path not in each.forgotten)
        if path not in repeated.new and size_now - max(size, 0) > added + early_bytes.get(path, 0):
            log.warning(
                "%s has also been written by others, so it keeps what this job's earlier start has added, "
                "and gets those rows again. Give each job a file of its own.",
                path,
            )
            continue
        if size == _MISSING:
            os.unlink(path)
        else:
            os.truncate(path, size)
        done.append(path)
    for each in (each for each in later if each.sizes.keys() & done):
        with each.note_files[0].open("r+") as file:  # With "a", we would note our own note.
            file.seek(0, os.SEEK_END)
            file.write(f"\n{json.dumps({'forget': done})}")
    for note_file in repeated.note_files:
        note_file.unlink(missing_ok=True)
    if done:
        log.info("this job has been here before, so what it wrote then is taken back: %s", listed(done))


def _repeated(call: Call, earlier: list[_EarlierCall]) -> _EarlierCall | None:
    """With another digest, a call that has completed may be one that the script now passes over."""
    alike = [each for each in earlier if each.call.outline == call.outline]
    equal = [each for each in alike if each.call.digest == call.digest]
    found = equal or [each for each in alike if not each.completed]
    # The first of the latest start. Older ones are left from a start that had come further.
    return next((each for each in found if each.call.number == found[-1].call.number), None)


def _read(folder: Path) -> list[_EarlierCall]:
    calls: dict[str, _EarlierCall] = {}
    for path in sorted(folder.glob("*.jsonl")):
        entries, lines = [], []
        with contextlib.suppress(FileNotFoundError):  # Another task of the job has just dealt with it.
            lines = path.read_bytes().splitlines()
        for line in lines:
            with contextlib.suppress(ValueError):  # A kill has cut it short.
                entries.append(json.loads(line))
        if entries and "outline" in entries[0]:
            found = calls.setdefault(entries[0]["name"], _EarlierCall(Call(**entries[0])))
            found.note_files.append(path)
            for entry in entries[1:]:
                found.add(entry)
    return list(calls.values())


def _state(path: str) -> dict[str, int]:
    size = _size(path)
    return {"size": size, "end": _checksum_of_end(path, size)}


def _checksum_of_end(path: str, size: int) -> int:
    """Of the last bytes that the file had at that size."""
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
