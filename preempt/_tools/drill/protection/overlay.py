"""A program that builds a copy-on-write view of all files, and holds it until its standard input is closed.

    python -m preempt._tools.drill.protection.overlay RUN_FOLDER STORE [WORD OF THE COMMAND ...]

The view uses overlayfs. An overlay shows the files of a "lower" folder, but never changes them. When a
process writes to a file, the kernel first copies it to an "upper" folder. Our upper folders are in STORE.

The view is a new root folder, in a mount namespace of its own, which the drilled processes join. It starts
empty, so whatever it shows has been put there by this module: as an overlay, as a copy, or else read-only.
Only RUN_FOLDER, the sockets of running services and the kernel's /dev, /proc and /sys are the real ones.

One overlay of / would be simpler, but does not work. An overlay does not show the mounts inside its lower
folder, and Linux lets no ordinary user make an overlay of a folder that has any. So each folder that has a
mount below it is rebuilt entry by entry.

The program prints one line, which is `READY` or else the reason why it has failed.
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

# These are the flags of the system calls `unshare` and `mount`, with the names that their manual pages use.
_CLONE_NEWNS = 0x20000
_CLONE_NEWUSER = 0x10000000
_MS_RDONLY = 1
_MS_REMOUNT = 32
_MS_BIND = 1 << 12
_MS_MOVE = 1 << 13
_MS_REC = 1 << 14
_MS_PRIVATE = 1 << 18
_LOCKED_FLAGS = os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC
"""In a user namespace, a remount fails unless it keeps these flags of the original mount."""
_KERNEL_FOLDERS = (Path("/dev"), Path("/proc"), Path("/sys"))
_SHARED_MEMORY = Path("/dev/shm")


class _CopyOnWriteView:
    """Builds the view below the folder `root`. Make this only in a new mount namespace.

    `likely` has the paths that the command will probably use. `is_privileged` is false if we needed a user
    namespace, in which overlays have more limits.
    """

    def __init__(self, store: Path, likely: list[Path], *, is_privileged: bool) -> None:
        self._likely = likely
        self._is_privileged = is_privileged
        self._above_mounts = {parent for point in _mount_points() for parent in point.parents}
        """The folders that have a mount somewhere below them, and so cannot be one overlay."""
        self._numbers = itertools.count()
        self._memory = store / "memory"
        self._memory.mkdir()
        _mount("tmpfs", self._memory, kind="tmpfs")
        if self._can_hold_upper_folders(store):
            self._store = store
        elif self._can_hold_upper_folders(self._memory):  # A network file system cannot hold them.
            self._store = self._memory
        else:
            raise OSError("overlayfs cannot be mounted")
        self.root = self._store / "root"
        self.root.mkdir()
        _mount(self.root, self.root, _MS_BIND)  # Only a mount point can later be moved to /.

    def build(self, run_folder: Path) -> None:
        """Fill the view with all of the machine's files."""
        self._add(Path("/"), self._store)
        if _SHARED_MEMORY.is_dir():
            shared = _SHARED_MEMORY.resolve()
            # CUDA can pin shared memory only if no disk is behind it.
            _mount("tmpfs", path_below(self.root, shared), kind="tmpfs")
            self._add(shared, self._memory)
        # No one can connect to a socket through an overlay. Slurm's commands and user look-ups need theirs.
        for path in _listening_sockets():
            with contextlib.suppress(OSError):
                _mount(path, path_below(self.root, path), _MS_BIND)
        # The drill must see the checkpoints and the trace, so the run's folder is the real one. The rest of
        # the scratch folder is read-only, which `entry.has_escaped` relies on.
        self._bind_read_only(run_folder.parent)
        _mount(run_folder, path_below(self.root, run_folder), _MS_BIND)

    def _add(self, path: Path, store: Path) -> None:
        """Add a file, a link or a whole folder to the view. Changes to it will go to `store`."""
        target = path_below(self.root, path)
        status = path.lstat()
        if stat.S_ISLNK(status.st_mode):
            target.symlink_to(os.readlink(path))
        elif _is_small_writable_file(path, status):
            shutil.copy2(path, target)  # A single file cannot be an overlay.
        elif not stat.S_ISDIR(status.st_mode):
            target.touch()  # A bind mount needs a file to be mounted on.
            self._bind_read_only(path)
        else:
            target.mkdir(exist_ok=True)
            self._add_folder(path, store)

    def _add_folder(self, folder: Path, store: Path) -> None:
        """Add a folder's contents to the view: as one overlay if possible, or else entry by entry."""
        target = path_below(self.root, folder)
        if folder in _KERNEL_FOLDERS:
            _mount(folder, target, _MS_BIND | _MS_REC)
        elif folder in self._above_mounts:
            for path in self._entries(folder):
                with contextlib.suppress(OSError):  # What we may not read stays empty in the view.
                    self._add(path, store)
        elif os.access(folder, os.X_OK):
            try:
                self._mount_overlay(folder, target, store)
            except OSError:
                self._bind_read_only(folder)

    def _entries(self, folder: Path) -> set[Path]:
        """Return the entries of a folder.

        Some folders may be entered but not listed, as /home often is. For those we return the entries that we
        know from the likely paths and the mount points.
        """
        with contextlib.suppress(PermissionError):
            return set(folder.iterdir())
        known = set()
        for path in (*self._likely, *_mount_points()):
            known.update([path, *path.parents])
        return {path for path in known if path.parent == folder}

    def _mount_overlay(self, folder: Path, target: Path, store: Path) -> None:
        """Show `folder` at `target`, as an overlay whose upper folder is a new one in `store`."""
        upper = store / f"changes-{next(self._numbers)}"
        work = store / f"work-{next(self._numbers)}"  # Overlayfs needs this beside each upper folder.
        upper.mkdir()
        work.mkdir()
        if not self._is_privileged:
            self._copy_up_in_advance(folder, upper)
        with contextlib.ExitStack() as opened:
            # "redirect_dir" lets the command rename an older folder, but only root may use it. Any other user
            # needs "userxattr" to mount an overlay at all.
            options = ["redirect_dir=on" if self._is_privileged else "userxattr"]
            # We name each folder by a descriptor, since a comma or a colon in its path would end the option.
            for name, path in (("lowerdir", folder), ("upperdir", upper), ("workdir", work)):
                descriptor = os.open(path, os.O_PATH)
                opened.callback(os.close, descriptor)
                options.append(f"{name}=/proc/self/fd/{descriptor}")
            # Without "volatile", the end of the view would wait until the store's whole disk is synced.
            _mount("overlay", target, kind="overlay", options=",".join([*options, "volatile"]))

    def _can_hold_upper_folders(self, store: Path) -> bool:
        """Return whether an overlay can keep its changes in `store`. We find out by trying it."""
        trial = store / "trial"
        trial.mkdir()
        try:
            self._mount_overlay(trial, trial, store)
            (trial / "file").touch()
        except OSError:
            return False
        return True

    def _copy_up_in_advance(self, folder: Path, upper: Path) -> None:
        """Copy to `upper` now what the kernel would refuse to copy when the command writes.

        A user namespace knows only one user and one group. The kernel cannot copy a file or a folder that has
        another owner or group, such as /scratch/users above the user's own folder.
        """
        starts = [folder, *(path for path in self._likely if path.is_relative_to(folder))]
        # A folder such as /scratch/users has too many entries for the search to come upon the user's own.
        # So we look for a folder with the user's name in each folder near the top.
        for path in nearest_entries(folder):
            users_folder = path / Path.home().name
            if os.path.isdir(users_folder):
                starts.append(users_folder)
        paths = set()
        for start in starts:
            paths.update(nearest_entries(start))

        for path in paths:
            with contextlib.suppress(OSError):
                status = path.lstat()
                copy = upper / path.relative_to(folder)
                is_ours = (status.st_uid, status.st_gid) == (os.geteuid(), os.getegid())
                if stat.S_ISDIR(status.st_mode) and os.access(path, os.W_OK):
                    copy.mkdir(parents=True, exist_ok=True)
                elif not is_ours and _is_small_writable_file(path, status):
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy2(path, copy)

    def _bind_read_only(self, path: Path) -> None:
        """Show the real file or folder in the view, but read-only. Linux needs two calls for that."""
        target = path_below(self.root, path)
        _mount(path, target, _MS_BIND)
        try:
            locked_flags = os.statvfs(target).f_flag & _LOCKED_FLAGS
            _mount(None, target, _MS_REMOUNT | _MS_BIND | _MS_RDONLY | locked_flags)
        except OSError as error:
            # The real path is now writable in the view, so the view must not be used. Our callers would pass
            # over an OSError, so we exit instead.
            raise SystemExit(f"{path} cannot be made read-only: {error}") from error


def _mount(
    source: str | Path | None, target: str | Path, flags: int = 0, *, kind: str = "", options: str = ""
) -> None:
    """Call mount(2). `kind` is the type of a new file system, and is left out for a bind or a move."""
    kernel.call("mount", source, target, kind or None, flags, options or None)


def _mount_points() -> Iterator[Path]:
    """Yield every path at which something is mounted in this namespace."""
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        escaped = line.split(b" ")[4]
        # The kernel writes a space and some other characters as a backslash and three octal digits.
        point = re.sub(rb"\\([0-7]{3})", lambda octal: bytes([int(octal[1], 8)]), escaped)
        yield Path(os.fsdecode(point))


def _listening_sockets() -> set[Path]:
    """Return the paths of the Unix sockets that are in use on this machine."""
    names = set()
    for line in Path("/proc/net/unix").read_bytes().splitlines():
        last_column = line.split(maxsplit=7)[-1]
        if last_column.startswith(b"/"):  # Many sockets have no path.
            names.add(os.path.realpath(os.fsdecode(last_column)))
    return {Path(name) for name in names if os.path.exists(name) and Path(name).is_socket()}


def _is_small_writable_file(path: Path, status: os.stat_result) -> bool:
    is_small_file = stat.S_ISREG(status.st_mode) and status.st_size <= SMALL_FILE_BYTES
    return is_small_file and os.access(path, os.W_OK)


def _enter_new_mount_namespace() -> bool:
    """Move this process to a new mount namespace, and return whether it was privileged enough to just do so.

    Root is. An ordinary user must make a user namespace too.
    """
    with contextlib.suppress(PermissionError):
        kernel.call("unshare", _CLONE_NEWNS)
        return True
    user = os.geteuid()
    group = os.getegid()
    kernel.call("unshare", _CLONE_NEWUSER | _CLONE_NEWNS)
    # We map the user's ids to themselves. The usual mapping to root would make the command look for another
    # user's home and caches.
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    return False


def main(run_folder: str, store: str, *command: str) -> None:
    """Build the view, say that it is ready, and keep its namespaces alive until standard input is closed."""
    likely = likely_paths(command)
    working_folder = Path.cwd()
    try:
        is_privileged = _enter_new_mount_namespace()
        _mount(None, "/", _MS_REC | _MS_PRIVATE)  # From here on, no other process sees what we mount.
        view = _CopyOnWriteView(Path(store), likely, is_privileged=is_privileged)
        view.build(Path(run_folder))
        path_below(view.root, working_folder).stat()  # This raises if the view lacks the working folder.
        os.chdir(view.root)  # `entry` finds the view as this process's working folder.
        # A process that joins the namespace gets the topmost mount on / as its root.
        _mount(".", "/", _MS_MOVE)
    except OSError as error:
        sys.exit(error.strerror or str(error))
    print(READY, flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main(*sys.argv[1:])
