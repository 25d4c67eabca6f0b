"""Writes files and computes their checksums in one pass, so that no save has to read them back.

A file's parts go to a `Sink`, which hashes the bytes on their way to the disk. For a background save the
sink keeps the bytes in memory instead, and another thread writes them later. A `Writer` holds the sinks and
the checksums of one rank.
"""

from __future__ import annotations

import contextlib
import errno
import io
import os
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
import xxhash

from preempt._base import threads
from preempt._base.log import log
from preempt._checkpoint.arena import Arena
from preempt._checkpoint.outline import outline
from preempt._checkpoint.sharing import Checksum, EarlierCheckpoint
from preempt._checkpoint.transfer import Part, Transfer
from preempt.errors import CheckpointError

_CHUNK = 1 << 20  # Small enough to be still in the CPU's cache between its hash and its write.
_READERS = 4
_WRITE_BACK = 16 << 20
_SMALL = 8 << 10  # Most writes are headers, for which the arena is more trouble than the copy.


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Add the path to an error from a call that knew only a descriptor."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or str(path)
        raise


def sync(path: Path) -> None:
    """Make a file, or a folder's entries, durable."""
    fd = os.open(path, os.O_RDONLY)
    try:
        with naming(path):
            os.fsync(fd)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some file systems cannot sync a folder.
            raise
    finally:
        os.close(fd)


def checksum(path: Path) -> Checksum:
    def chunks() -> Iterator[memoryview]:
        buffer = memoryview(bytearray(_CHUNK // 4))
        with naming(path), path.open("rb", buffering=0) as file:
            while count := file.readinto(buffer):
                yield buffer[:count]

    return checksum_of_parts(chunks())


def checksum_of_parts(parts: Iterable[Part]) -> Checksum:
    digest, size = xxhash.xxh3_128(), 0
    for piece in Transfer().to_host(parts):
        digest.update(piece)
        size += memoryview(piece).nbytes
    return {"bytes": size, "xxh3_128": digest.hexdigest()}


def _damaged(files: dict[Path, Checksum]) -> list[Path]:
    """Those that cannot be read, or have another checksum. Several threads read them."""
    waiting, intact = list(files), set[Path]()

    def check() -> None:
        with contextlib.suppress(IndexError):  # No file is left.
            while True:
                path = waiting.pop()
                with contextlib.suppress(OSError):
                    if checksum(path) == files[path]:
                        intact.add(path)

    helpers = []
    with contextlib.suppress(RuntimeError):  # A limit on memory may leave no room for another thread.
        for _ in range(min(_READERS, len(files)) - 1):
            helpers.append(threads.start("verify", check))
    check()
    for helper in helpers:
        helper.join()
    return [path for path in files if path not in intact]


class Sink(io.RawIOBase):
    """A new file. With an arena, what is written stays there, up to `limit`, until `finish`.

    `write` keeps an error for `check`: one raised into torch's zip writer comes out as "unexpected pos".
    """

    def __init__(self, path: Path, arena: Arena | None = None, limit: float = 0) -> None:
        super().__init__()
        self.path = path
        self._arena, self._limit = arena, limit
        self._held: list[bytes | memoryview] = []
        self._file: io.BufferedWriter | None = None
        self._digest = xxhash.xxh3_128()
        self._taken = self._written = self._sent = 0
        self._error: OSError | None = None

    @property
    def held(self) -> bool:
        return self._arena is not None

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._taken

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        self._taken += len(view)
        if self._arena is not None and len(view) < _SMALL:
            self._held.append(view.tobytes())
        elif self._error is None:
            try:
                if not self._hold(view):
                    self._drain(view)
            except OSError as error:
                self._error = error.with_traceback(None)  # Its frames hold views of the caller's memory.
        return len(view)

    def write_parts(self, parts: Iterable[Part]) -> None:
        for piece in Transfer().to_host(parts):
            self.write(piece)
            self.check()

    def _hold(self, view: memoryview) -> bool:
        if self._arena is None or self._arena.used + len(view) > self._limit:
            return False
        try:
            self._held.append(self._arena.copy(view))
        except MemoryError:
            return False
        return True

    def check(self) -> None:
        if self._error is not None:
            with naming(self.path):
                raise self._error

    def finish(self) -> Checksum:
        """Write what is held, and make the file durable."""
        self.check()
        with naming(self.path), self._drain() as file:
            file.flush()
            os.fsync(file.fileno())
        return {"bytes": self._written, "xxh3_128": self._digest.hexdigest()}

    def abandon(self) -> None:
        self._held = []
        if self._file is not None:
            with contextlib.suppress(OSError):
                self._file.close()

    def _drain(self, *more: memoryview) -> io.BufferedWriter:
        views, self._held, self._arena = [*self._held, *more], [], None
        if self._file is None:
            self._file = self.path.open("xb")
        for view in views:
            for start in range(0, len(view), _CHUNK):
                chunk = view[start : start + _CHUNK]
                self._digest.update(chunk)
                self._written += self._file.write(chunk)
                if self._written - self._sent >= _WRITE_BACK:
                    self._start_write_back(self._file.fileno())
        return self._file

    def _start_write_back(self, fd: int) -> None:
        # The disk then works while we hash, instead of idling until the fsync.
        with contextlib.suppress(AttributeError, OSError):
            os.posix_fadvise(fd, self._sent, self._written - self._sent, os.POSIX_FADV_DONTNEED)
        self._sent = self._written


def _stamp(path: Path) -> tuple[int, ...] | None:
    try:
        stat = path.stat()
    except FileNotFoundError:
        return None
    return stat.st_ino, stat.st_size, stat.st_mtime_ns


class Writer:
    """One rank's files in one staging folder. After `hold_in`, they go to memory first."""

    def __init__(self, folder: Path, earlier: EarlierCheckpoint | None = None) -> None:
        self.folder = folder.resolve()
        self._earlier = earlier or EarlierCheckpoint()
        self._linked: dict[str, Callable[[], Iterable[Part]]] = {}
        self.shared_bytes = 0
        self.arena: Arena | None = None
        self._limit: float = 0
        self._held: dict[str, Sink] = {}
        self._done: dict[str, tuple[Checksum, tuple[int, ...] | None]] = {}

    def hold_in(self, arena: Arena | None, limit: float = 0) -> None:
        """Keep the next files in `arena`, until `limit` bytes of it are used. None writes them to disk."""
        self.arena, self._limit = arena, limit

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[Sink]:
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        sink = Sink(path, self.arena, self._limit)
        try:
            yield sink
            sink.check()
            if sink.held:
                self._held[name] = sink
            else:
                self._done[name] = sink.finish(), _stamp(path)
        except BaseException:
            sink.abandon()
            raise

    def write(self, name: str, parts: Iterable[Part]) -> None:
        with self.open(name) as sink:
            sink.write_parts(parts)

    def share(self, name: str, parts: Callable[[], Iterable[Part]]) -> None:
        """Write a file, or link to that of the earlier checkpoint if it has the same bytes."""
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        same = self._earlier.link(name, path, lambda: checksum_of_parts(parts()))
        if same is None:
            self.write(name, parts())
        else:
            self.shared_bytes += same["bytes"]
            self._linked[name], self._done[name] = parts, (same, _stamp(path))

    def save(self, obj: object, name: str, *, may_share: bool = False) -> None:
        """As `torch.save`."""
        parts = outline(obj)
        if parts is None:
            with self.open(name) as sink:
                torch.save(obj, sink)  # type: ignore[arg-type]
        elif may_share:
            self.share(name, parts.copy)
        else:
            self.write(name, parts)

    def discard(self, name: str) -> None:
        """Remove a file that this rank wrote. Another rank's file stays, so that writing over it fails."""
        self._held.pop(name, None)
        if self._done.pop(name, None):
            (self.folder / name).unlink(missing_ok=True)

    def names(self) -> list[str]:
        """The files whose checksums we will know: not those that a hook has changed or moved since."""
        self._done = {
            name: done for name, done in self._done.items() if done[1] == _stamp(self.folder / name)
        }
        return [*self._held, *self._done]

    def finish(self) -> dict[str, Checksum]:
        """Write what is held, and return the checksums of all files, which are then durable."""
        held, self._held = self._held, {}
        try:
            self._replace_damaged_links()
            sums = {name: done[0] for name, done in self._done.items()}
            return sums | {name: sink.finish() for name, sink in held.items()}
        finally:
            for sink in held.values():
                sink.abandon()

    def _replace_damaged_links(self) -> None:
        """Training may have gone on. The checksum tells whether the tensors are still what they were."""
        linked, self._linked = self._linked, {}
        expected = {self.folder / name: self._done[name][0] for name in linked if name in self._done}
        for path in _damaged(expected):
            name = path.relative_to(self.folder).as_posix()
            log.warning("%s of the earlier checkpoints is damaged, so this one gets a new copy", name)
            self.discard(name)
            self.write(name, linked[name]())
            if self._done[name][0] != expected[path]:
                self._earlier.replace_by(self.folder, {})
                raise CheckpointError(f"{name} was damaged, and its tensors have changed during the save")

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Let `write_file` use this writer, on this thread."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current: ContextVar[Writer | None] = ContextVar("preempt_writer", default=None)


def write_file(obj: object, path: str | os.PathLike[str]) -> None:
    """`torch.save(obj, path)`, but durable, and faster.

    Called by a hook, for a path in the staging folder, it spares the save a second pass for the checksum.
    In a background save it only copies `obj`: the file appears later, so the hook cannot read or move it.
    It fails rather than overwrite what another rank or writer put there. Anywhere else, the file is
    replaced atomically.
    """
    write_with(path, lambda writer, name: writer.save(obj, name))


def write_parts(parts: Iterable[Part], path: str | os.PathLike[str]) -> None:
    """The same for a file that is given in pieces. Tensors are flat, and of bytes."""
    write_with(path, lambda writer, name: writer.write(name, parts))


def write_with(path: str | os.PathLike[str], write: Callable[[Writer, str], None]) -> None:
    """The same for any way to write. `write` gets the writer, and the file's name in its folder."""
    target = Path(path).resolve()
    writer = _current.get()
    if writer is not None and target.is_relative_to(writer.folder):
        name = target.relative_to(writer.folder).as_posix()
        writer.discard(name)
        write(writer, name)
        return
    draft = target.with_name(f".preempt-{secrets.token_hex(8)}")
    try:
        write(Writer(target.parent), draft.name)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
    sync(target.parent)


def is_being_written(path: Path) -> bool:
    """Whether a hook has written this file, which a background save may still hold in memory."""
    writer = _current.get()
    return path.exists() or (
        writer is not None and path.resolve() in map(writer.folder.joinpath, writer.names())
    )
