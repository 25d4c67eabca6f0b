"""A real mounted file system that stalls or fails on demand, as a cluster's shared disk does.

It is a FUSE mount over a plain folder. Its server is a process of its own, which obeys one JSON order a line.
"""

import ctypes.util
import errno
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path

from tests.support.processes import ROOT, wait_for

_ATTRIBUTES = ("gid", "uid", "mode", "nlink", "size")
_TIMES = ("atime", "ctime", "mtime")
_SPACE = ("bavail", "bfree", "blocks", "bsize", "favail", "ffree", "files", "frsize", "namemax")


def unavailable():
    """Why nothing can be mounted here, with the fix; None if it can."""
    if not (shutil.which("fusermount") and ctypes.util.find_library("fuse")):
        return "no FUSE: apt-get install fuse3 libfuse2"
    return None if os.access("/dev/fuse", os.W_OK) else "no access to /dev/fuse"


class FaultyDisk:
    """Mounted at `path` for the length of a `with` block. `backing` has the same files, and never fails.

    With `cache_s`, the kernel remembers names, and that a name was missing, as an NFS client does.
    """

    def __init__(self, path, *, backing=None, cache_s=0):
        self.path, self.backing, self._cache_s = Path(path), Path(backing or f"{path}.backing"), cache_s

    def __enter__(self):
        self.path.mkdir(parents=True, exist_ok=True)
        self.backing.mkdir(parents=True, exist_ok=True)
        command = [sys.executable, "-m", __name__, self.backing, self.path, str(self._cache_s)]
        self._server = subprocess.Popen(
            command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        wait_for(lambda: os.path.ismount(self.path), f"{self.path} to be mounted", 60)
        return self

    def __exit__(self, *_):
        self._server.communicate(timeout=60)

    def stall(self):
        """Every operation waits, until `heal`."""
        self._order(stall=True)

    def fail(self, error, *, operation=".*", path="", times=-1):
        """Answer with `error`, such as "EIO", `times` times or until `heal`. The other two are patterns."""
        self._order(rule={"error": error, "operation": operation, "path": path, "times": times})

    def fill(self):
        self.fail("EDQUOT", operation="write|create|mkdir")

    def heal(self):
        self._order(heal=True)

    @property
    def operations(self):
        """How many have been asked for so far."""
        return self._order()

    def _order(self, **order):
        print(json.dumps(order), file=self._server.stdin, flush=True)
        return int(self._server.stdout.readline())


class _Server:
    use_ns = True
    chmod, chown, mkdir, rmdir = map(staticmethod, (os.chmod, os.chown, os.mkdir, os.rmdir))
    unlink, readlink = map(staticmethod, (os.unlink, os.readlink))

    def __init__(self, backing, mount):
        self._backing, self._mount = backing, mount
        self._count, self._rules, self._moving = 0, [], threading.Event()
        self._moving.set()

    def obey(self):
        for order in map(json.loads, sys.stdin):
            if "stall" in order:
                self._moving.clear()
            if "rule" in order:
                self._rules.append(order["rule"])
            if "heal" in order:
                self._rules.clear()
                self._moving.set()
            print(self._count, flush=True)
        subprocess.run(["fusermount", "-u", "-z", self._mount], check=False)
        os._exit(0)  # What still waits for this disk gets an error.

    def __call__(self, operation, path, *args):
        self._count += 1
        self._moving.wait()
        for rule in list(self._rules):
            matches = re.fullmatch(rule["operation"], operation) and re.search(rule["path"], path or "")
            if matches and rule["times"]:
                rule["times"] -= 1
                raise OSError(getattr(errno, rule["error"]), rule["error"])
        return getattr(self, operation)(self._backing + (path or ""), *args)

    def getattr(self, path, fd=None):
        status = os.stat(fd or path, follow_symlinks=bool(fd))
        times = {f"st_{name}": getattr(status, f"st_{name}_ns") for name in _TIMES}
        return times | {f"st_{name}": getattr(status, f"st_{name}") for name in _ATTRIBUTES}

    def utimens(self, path, times=None):
        os.utime(path, **({"ns": times} if times else {}))

    def statfs(self, path):
        return {f"f_{name}": getattr(os.statvfs(path), f"f_{name}") for name in _SPACE}

    def readdir(self, path, _fd):
        return [".", "..", *os.listdir(path)]

    def open(self, path, flags):
        return os.open(path, flags & ~(os.O_DIRECT | os.O_APPEND))

    def create(self, path, mode):
        return os.open(path, os.O_RDWR | os.O_CREAT, mode)

    def read(self, _path, size, offset, fd):
        return os.pread(fd, size, offset)

    def write(self, _path, data, offset, fd):
        return os.pwrite(fd, data, offset)

    def truncate(self, path, size, fd=None):
        os.truncate(fd or path, size)

    def release(self, _path, fd):
        os.close(fd)

    def rename(self, path, new):
        os.rename(path, self._backing + new)

    def link(self, path, source):
        os.link(self._backing + source, path)

    def symlink(self, path, target):
        os.symlink(target, path)

    def flush(self, *_):
        """Nothing to do, but the kernel waits for the answer each time that a descriptor is closed."""

    fsync = fsyncdir = flush


if __name__ == "__main__":
    import fuse

    backing, mount, cache_s = sys.argv[1:]
    server = _Server(backing, mount)
    threading.Thread(target=server.obey).start()
    caches = {f"{what}_timeout": cache_s for what in ("attr", "entry", "negative")}
    fuse.FUSE(server, mount, foreground=True, big_writes=True, **caches)
