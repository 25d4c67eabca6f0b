"""A program that builds a copy-on-write view of all files, and holds it until its standard input is closed.

    python -m preempt._tools.drill.protection.overlay RUN_FOLDER STORE [WORD OF THE COMMAND ...]

The view is a new root folder in a mount namespace of its own. It starts empty, so whatever it shows has been
put there by this module: as an overlay whose changes go to STORE, or else read-only. Only RUN_FOLDER and the
kernel's /dev, /proc and /sys are the real ones.

One overlay of / would not do. An overlay does not show the mounts inside its folder, and Linux lets no
ordinary user make one of such a folder. So each folder that has a mount below it is rebuilt entry by entry.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import shutil
import stat
import sys
from collections.abc import Iterator
from pathlib import Path

from preempt._tools.drill.protection import kernel
from preempt._tools.drill.protection.likely_paths import likely_paths, nearest_entries
from preempt._tools.drill.protection.working_copy import SMALL_FILE_BYTES, path_below

READY = "ready"
_NEW_MOUNT_NAMESPACE, _NEW_USER_NAMESPACE = 0x20000, 0x10000000
_READ_ONLY, _REMOUNT, _BIND, _MOVE, _RECURSIVE, _PRIVATE = 1, 32, 1 << 12, 1 << 13, 1 << 14, 1 << 18
_LOCKED_FLAGS = os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC
"""A user namespace must keep these when it mounts something again."""
_KERNEL_FOLDERS = (Path("/dev"), Path("/proc"), Path("/sys"))
_SHARED_MEMORY = Path("/dev/shm")


class _View:
    def __init__(self, store: Path, likely: list[Path], *, is_privileged: bool) -> None:
        self._likely, self._is_privileged = likely, is_privileged
        self._above_mounts = {parent for point in _mount_points() for parent in point.parents}
        self._numbers = itertools.count()
        self._memory = store / "memory"
        self._memory.mkdir()
        _mount("tmpfs", self._memory, kind="tmpfs")
        # A network file system cannot take an overlay's changes.
        self._store = store if self._can_take_changes(store) else self._memory
        if self._store is self._memory and not self._can_take_changes(self._memory):
            raise OSError("overlayfs cannot be mounted")
        self.root = self._store / "root"
        self.root.mkdir()
        _mount(self.root, self.root, _BIND)

    def build(self, run_folder: Path) -> None:
        self._add(Path("/"), self._store)
        if _SHARED_MEMORY.is_dir():
            shared = _SHARED_MEMORY.resolve()
            # CUDA can pin shared memory only if no disk is behind it.
            _mount("tmpfs", path_below(self.root, shared), kind="tmpfs")
            self._add(shared, self._memory)
        # No one can connect to a socket through an overlay. Slurm's commands and user look-ups need theirs.
        for path in _listening_sockets():
            with contextlib.suppress(OSError):
                _mount(path, path_below(self.root, path), _BIND)
        self._bind_read_only(run_folder.parent)
        _mount(run_folder, path_below(self.root, run_folder), _BIND)

    def _add(self, path: Path, store: Path) -> None:
        target, status = path_below(self.root, path), path.lstat()
        if stat.S_ISLNK(status.st_mode):
            target.symlink_to(os.readlink(path))
        elif _is_small_writable_file(path, status):
            shutil.copy2(path, target)
        elif not stat.S_ISDIR(status.st_mode):
            target.touch()
            self._bind_read_only(path)
        else:
            target.mkdir(exist_ok=True)
            self._add_folder(path, store)

    def _add_folder(self, folder: Path, store: Path) -> None:
        target = path_below(self.root, folder)
        if folder in _KERNEL_FOLDERS:
            _mount(folder, target, _BIND | _RECURSIVE)
        elif folder in self._above_mounts:
            for path in self._entries(folder):
                with contextlib.suppress(OSError):  # What we may not read stays empty in the view.
                    self._add(path, store)
        elif os.access(folder, os.X_OK):
            try:
                self._overlay(folder, target, store)
            except OSError:
                self._bind_read_only(folder)

    def _entries(self, folder: Path) -> set[Path]:
        """Where a folder may be entered but not listed, as /home often is, we still know some of them."""
        with contextlib.suppress(PermissionError):
            return set(folder.iterdir())
        known = [*self._likely, *_mount_points()]
        return {each for path in known for each in (path, *path.parents) if each.parent == folder}

    def _overlay(self, folder: Path, target: Path, store: Path) -> None:
        upper, work = (store / f"{name}-{next(self._numbers)}" for name in ("changes", "work"))
        upper.mkdir()
        work.mkdir()
        if not self._is_privileged:
            self._take_over_what_others_own(folder, upper)
        with contextlib.ExitStack() as opened:
            # By descriptor, since a comma or a colon in a path would end the option.
            options = ["redirect_dir=on" if self._is_privileged else "userxattr"]
            for name, path in (("lowerdir", folder), ("upperdir", upper), ("workdir", work)):
                descriptor = os.open(path, os.O_PATH)
                opened.callback(os.close, descriptor)
                options.append(f"{name}=/proc/self/fd/{descriptor}")
            # Without "volatile", the end of the view would wait until the store's whole disk is synced.
            _mount("overlay", target, kind="overlay", options=",".join([*options, "volatile"]))

    def _can_take_changes(self, store: Path) -> bool:
        trial = store / "trial"
        trial.mkdir()
        try:
            self._overlay(trial, trial, store)
            (trial / "file").touch()
        except OSError:
            return False
        return True

    def _take_over_what_others_own(self, folder: Path, upper: Path) -> None:
        """Copy to `upper` now what the kernel would refuse to copy when the command writes.

        A user namespace knows only one user and one group. The kernel cannot copy a file or a folder that has
        another owner or group, such as /scratch/users above the user's own folder.
        """
        starts = [folder, *(path for path in self._likely if path.is_relative_to(folder))]
        # A folder such as /scratch/users has too many entries for the search to come upon the user's own.
        starts += filter(os.path.isdir, [path / Path.home().name for path in nearest_entries(folder)])
        for path in {path for start in starts for path in nearest_entries(start)}:
            with contextlib.suppress(OSError):
                status, copy = path.lstat(), upper / path.relative_to(folder)
                is_ours = (status.st_uid, status.st_gid) == (os.geteuid(), os.getegid())
                if stat.S_ISDIR(status.st_mode) and os.access(path, os.W_OK):
                    copy.mkdir(parents=True, exist_ok=True)
                elif not is_ours and _is_small_writable_file(path, status):
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy2(path, copy)

    def _bind_read_only(self, path: Path) -> None:
        target = path_below(self.root, path)
        _mount(path, target, _BIND)
        try:
            _mount(None, target, _REMOUNT | _BIND | _READ_ONLY | os.statvfs(target).f_flag & _LOCKED_FLAGS)
        except OSError as error:
            # Not an OSError, which a caller would pass over. The view must not be used.
            raise SystemExit(f"{path} cannot be made read-only: {error}") from error


def _mount(
    source: str | Path | None, target: str | Path, flags: int = 0, *, kind: str = "", options: str = ""
) -> None:
    kernel.call("mount", source, target, kind or None, flags, options or None)


def _mount_points() -> Iterator[Path]:
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        point = re.sub(rb"\\([0-7]{3})", lambda octal: bytes([int(octal[1], 8)]), line.split(b" ")[4])
        yield Path(os.fsdecode(point))


def _listening_sockets() -> set[Path]:
    rows = (line.split(maxsplit=7) for line in Path("/proc/net/unix").read_bytes().splitlines())
    paths = {os.path.realpath(os.fsdecode(row[-1])) for row in rows if row[-1].startswith(b"/")}
    return {Path(path) for path in paths if os.path.exists(path) and Path(path).is_socket()}


def _is_small_writable_file(path: Path, status: os.stat_result) -> bool:
    return stat.S_ISREG(status.st_mode) and status.st_size <= SMALL_FILE_BYTES and os.access(path, os.W_OK)


def _leave_the_mount_namespace() -> bool:
    """Returns whether this process was allowed to do so without a user namespace, as root is."""
    with contextlib.suppress(PermissionError):
        kernel.call("unshare", _NEW_MOUNT_NAMESPACE)
        return True
    user, group = os.geteuid(), os.getegid()
    kernel.call("unshare", _NEW_USER_NAMESPACE | _NEW_MOUNT_NAMESPACE)
    # The command keeps its own ids. As root, it would look for another user's home and caches.
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    return False


def main(run_folder: str, store: str, *command: str) -> None:
    likely, working_folder = likely_paths(command), Path.cwd()
    try:
        is_privileged = _leave_the_mount_namespace()
        _mount(None, "/", _RECURSIVE | _PRIVATE)  # From here on, no other process sees what we mount.
        view = _View(Path(store), likely, is_privileged=is_privileged)
        view.build(Path(run_folder))
        path_below(view.root, working_folder).stat()  # Without it, the view is of no use.
        os.chdir(view.root)
        # A process that joins the namespace gets the topmost mount on / as its root.
        _mount(".", "/", _MOVE)
    except OSError as error:
        sys.exit(error.strerror or str(error))
    print(READY, flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main(*sys.argv[1:])
