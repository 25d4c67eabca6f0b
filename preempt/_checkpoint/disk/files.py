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
import resource
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash

from preempt._base import threads
from preempt._base.log import log
from preempt._checkpoint.disk.copy_buffer import CopyBuffer
from preempt._checkpoint.disk.hard_links import Checksum, EarlierCheckpoint
from preempt._checkpoint.disk.torch_save_parts import torch_save_parts
from preempt._checkpoint.disk.transfer import Part, Transfer
from preempt.errors import CheckpointError

# A chunk is small enough to be still in the CPU's cache between its hash and its write.
_CHUNK_BYTES = 1 << 20
# How many threads read files at the same time, to verify them.
_READERS = 4
# After this many bytes we ask the kernel to begin writing them to the disk.
_WRITE_BACK_BYTES = 16 << 20
# A write below this size is usually a header. Copying it is less work than finding a place in the copy
# buffer.
_SMALL_WRITE_BYTES = 8 << 10


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Add `path` to an `OSError` of this block. A call on a file descriptor cannot name the file."""
    try:
        yield
    except OSError as error:
        if not error.filename:
            error.filename = str(path)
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
    """Read a file, and return its size and hash."""

    def chunks() -> Iterator[memoryview]:
        buffer = memoryview(bytearray(_CHUNK_BYTES // 4))
        with naming(path), path.open("rb", buffering=0) as file:
            while count := file.readinto(buffer):
                yield buffer[:count]

    return checksum_of_parts(chunks())


def checksum_of_parts(parts: Iterable[Part]) -> Checksum:
    """Return the checksum that a file of these parts would have."""
    digest = xxhash.xxh3_128()
    size = 0
    for piece in Transfer().to_host(parts):
        digest.update(piece)
        size += memoryview(piece).nbytes
    return {"bytes": size, "xxh3_128": digest.hexdigest()}


def failing_verification(expected: dict[Path, Checksum]) -> list[Path]:
    """Return the files that cannot be read, or that have another checksum than the expected one.

    Several threads share the reading, since neither reading nor hashing holds the GIL.
    """
    waiting = list(expected)
    intact: set[Path] = set()

    def verify_waiting_files() -> None:
        while True:
            try:
                path = waiting.pop()
            except IndexError:
                return
            with contextlib.suppress(OSError):
                if checksum(path) == expected[path]:
                    intact.add(path)

    helpers = []
    with contextlib.suppress(RuntimeError):  # A limit on processes may allow no further thread.
        for _ in range(min(_most_readers(), len(expected)) - 1):
            helpers.append(threads.start("verify", verify_waiting_files))
    verify_waiting_files()
    for helper in helpers:
        helper.join()
    return [path for path in expected if path not in intact]


def _most_readers() -> int:
    """A thread's stack counts against `ulimit -v` and `-d`, so under those we start none."""
    limits = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    if any(limit != resource.RLIM_INFINITY for limit in limits):
        return 1
    return _READERS


class Sink(io.RawIOBase):
    """A new file that hashes all that is written to it.

    With a `copy_buffer`, the bytes stay in that memory until `finish` writes them. If the copy buffer would
    grow beyond `limit` bytes, the sink writes to the disk at once instead.

    `write` does not raise an error of the disk, but keeps it for `check`. The reason is that torch's zip
    writer calls `write`, and turns any error into the message "unexpected pos".
    """

    def __init__(self, path: Path, copy_buffer: CopyBuffer | None = None, limit: float = 0) -> None:
        super().__init__()
        self.path = path
        self._copy_buffer = copy_buffer
        self._limit = limit
        self._held: list[bytes | memoryview] = []
        self._file: io.BufferedWriter | None = None
        self._digest = xxhash.xxh3_128()
        self._taken = 0  # The bytes that `write` has been given.
        self._written = 0  # The bytes that have gone to the file.
        self._sent = 0  # The bytes that the kernel has been asked to write to the disk.
        self._error: OSError | None = None

    @property
    def held(self) -> bool:
        """Whether all bytes are still in memory, so that the file does not exist yet."""
        return self._copy_buffer is not None

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._taken

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        self._taken += len(view)
        if self._copy_buffer is not None and len(view) < _SMALL_WRITE_BYTES:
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
        """Copy the bytes into the copy buffer. Return False if there is no room for them."""
        if self._copy_buffer is None or self._copy_buffer.used + len(view) > self._limit:
            return False
        try:
            self._held.append(self._copy_buffer.copy(view))
        except MemoryError:
            return False
        return True

    def check(self) -> None:
        """Raise the error that a `write` has met, if any."""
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
        """Give up on the file. The caller removes the folder that holds it."""
        self._held = []
        if self._file is not None:
            with contextlib.suppress(OSError):
                self._file.close()

    def _drain(self, *more: memoryview) -> io.BufferedWriter:
        """Write the held bytes and then `more` to the file. Nothing is held in memory from then on."""
        views = [*self._held, *more]
        self._held = []
        self._copy_buffer = None
        if self._file is None:
            self._file = self.path.open("xb")
        for view in views:
            for start in range(0, len(view), _CHUNK_BYTES):
                chunk = view[start : start + _CHUNK_BYTES]
                self._digest.update(chunk)
                self._written += self._file.write(chunk)
                if self._written - self._sent >= _WRITE_BACK_BYTES:
                    self._start_write_back(self._file.fileno())
        return self._file

    def _start_write_back(self, fd: int) -> None:
        # The disk then works while we hash, instead of idling until the fsync.
        with contextlib.suppress(AttributeError, OSError):
            os.posix_fadvise(fd, self._sent, self._written - self._sent, os.POSIX_FADV_DONTNEED)
        self._sent = self._written


class _WrittenFile(NamedTuple):
    checksum: Checksum
    stamp: tuple[int, ...] | None


def _stamp(path: Path) -> tuple[int, ...] | None:
    """Return a value that changes when somebody changes, replaces or removes the file."""
    try:
        stat = path.stat()
    except FileNotFoundError:
        return None
    return stat.st_ino, stat.st_size, stat.st_mtime_ns


class Writer:
    """Writes one rank's files into the folder of a checkpoint that is not committed yet.

    It remembers the checksum of each file for the manifest. After `hold_in`, files go to memory first, and
    reach the disk in `finish`.
    """

    def __init__(self, folder: Path, earlier: EarlierCheckpoint | None = None) -> None:
        self.folder = folder.resolve()
        self._earlier = earlier or EarlierCheckpoint()
        # For each file that is a hard link, a function that gives its bytes, in case it must be written.
        self._linked: dict[str, Callable[[], Iterable[Part]]] = {}
        self.shared_bytes = 0
        self.copy_buffer: CopyBuffer | None = None
        self._limit: float = 0
        self._held: dict[str, Sink] = {}
        self._done: dict[str, _WrittenFile] = {}

    def hold_in(self, copy_buffer: CopyBuffer | None, limit: float = 0) -> None:
        """Keep the next files in `copy_buffer`, up to `limit` bytes. With None, write them to the disk."""
        self.copy_buffer = copy_buffer
        self._limit = limit

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[Sink]:
        """Make a new file, which is complete when the block ends."""
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        sink = Sink(path, self.copy_buffer, self._limit)
        try:
            yield sink
            sink.check()
            if sink.held:
                self._held[name] = sink
            else:
                self._done[name] = _WrittenFile(sink.finish(), _stamp(path))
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
            self._linked[name] = parts
            self._done[name] = _WrittenFile(same, _stamp(path))

    def save(self, obj: object, name: str, *, may_share: bool = False) -> None:
        """Write the file that `torch.save` would write. With `may_share`, it may become a hard link."""
        parts = torch_save_parts(obj)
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
        """Return the files whose checksums we will know, without those that a hook has changed or moved."""
        for name, written in list(self._done.items()):
            if written.stamp != _stamp(self.folder / name):
                del self._done[name]
        return [*self._held, *self._done]

    def finish(self) -> dict[str, Checksum]:
        """Write what is held, and return the checksums of all files, which are then durable."""
        held = self._held
        self._held = {}
        try:
            self._replace_damaged_links()
            checksums = {name: written.checksum for name, written in self._done.items()}
            for name, sink in held.items():
                checksums[name] = sink.finish()
            return checksums
        finally:
            for sink in held.values():
                sink.abandon()

    def _replace_damaged_links(self) -> None:
        """Read each file that we have linked to, and write it anew if it is damaged.

        In a background save, training has gone on meanwhile. So the checksum of the new file must show that
        the tensors are still what they were.
        """
        linked = self._linked
        self._linked = {}
        expected = {self.folder / name: self._done[name].checksum for name in linked if name in self._done}
        for path in failing_verification(expected):
            name = path.relative_to(self.folder).as_posix()
            log.warning("%s of the earlier checkpoints is damaged, so this one gets a new copy", name)
            self.discard(name)
            self.write(name, linked[name]())
            if self._done[name].checksum != expected[path]:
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
    """Do what `torch.save(obj, path)` does, but make the file durable.

    If a hook calls this for a path in the checkpoint that is being saved, the save need not read the file
    again for its checksum. In a background save the call only copies `obj`. The file appears later, so the
    hook cannot read or move it. The call fails if another rank or writer has put a file there.

    A file at any other path is replaced atomically.
    """
    write_with(path, lambda writer, name: writer.save(obj, name))


def write_parts(parts: Iterable[Part], path: str | os.PathLike[str]) -> None:
    """Like `write_file`, for a file that is given in parts. A tensor among them is flat, and holds bytes."""
    write_with(path, lambda writer, name: writer.write(name, parts))


def write_with(path: str | os.PathLike[str], write: Callable[[Writer, str], None]) -> None:
    """Like `write_file`, for any way to write. `write` gets a writer, and the file's name in its folder."""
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
    if path.exists():
        return True
    if writer is None:
        return False
    return path.resolve() in [writer.folder / name for name in writer.names()]
