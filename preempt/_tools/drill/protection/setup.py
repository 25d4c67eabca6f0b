"""Prepares the protection of one run, and throws away what the run has written when it is over."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import select
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from preempt._tools.drill.protection import entry, landlock, overlay, working_copy
from preempt.errors import ConfigError

_PATIENCE_S = 60.0
"""Building the view looks at every mount, and one of them may hang."""
_VIEW_ADVICE = (
    "The command ran in a copy-on-write view of your files. There it cannot change what belongs to another "
    "user or group, rename an older folder, or rename a file from one top folder to another. On other nodes "
    "it can write only under guard.dir. If that is what failed, have it write under guard.dir."
)
_LANDLOCK_ADVICE = (
    "This machine allows no copy-on-write view ({reason}). So the command ran in a copy of the working "
    "folder, and could not write outside it, or into an older file above 1 MiB. If that is what failed, give "
    "it a new output folder by a relative path, or have it write under guard.dir."
)


@dataclasses.dataclass(frozen=True)
class Protection:
    """How to start a command under it. The defaults stand for no protection."""

    prefix: Sequence[str] = ()
    env: Mapping[str, str] = dataclasses.field(default_factory=dict)
    cwd: Path | None = None
    advice: str | None = None
    """For a user whose command has failed to write."""


class _NoView(Exception):
    """Says why the copy-on-write view cannot be had."""


@contextlib.contextmanager
def protect(run_folder: Path, command: Sequence[str], env: Mapping[str, str]) -> Iterator[Protection]:
    """All starts of the command within the block see each other's files, as the attempts of a job do."""
    with contextlib.ExitStack() as cleanup:
        # One path for all runs, since a script may keep its working folder in the state that they compare.
        store = run_folder.with_name("files")
        store.mkdir()
        cleanup.callback(_remove, store)
        # Not in the scratch folder, whose path may be too long for a socket.
        temporary = Path(tempfile.mkdtemp(prefix="preempt-"))
        cleanup.callback(_remove, temporary)
        settings = entry.Settings(str(store), str(temporary))
        try:
            holder = cleanup.enter_context(_view(run_folder, store, command, env))
        except _NoView as reason:
            protection = _prepare_for_landlock(run_folder, store / "copy", temporary, str(reason))
        else:
            settings = dataclasses.replace(settings, holder=holder, namespace=entry.namespace_of(holder))
            protection = Protection(entry.command_prefix(run_folder), advice=_VIEW_ADVICE)
        settings.write(run_folder)
        yield protection


@contextlib.contextmanager
def _view(run_folder: Path, store: Path, command: Sequence[str], env: Mapping[str, str]) -> Iterator[int]:
    """Gives the id of the process that holds it."""
    holder = subprocess.Popen(
        [sys.executable, "-W", "ignore", "-m", overlay.__name__, run_folder, store, *command],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=env,
        start_new_session=True,
    )
    assert holder.stdin is not None and holder.stdout is not None
    try:
        if not select.select([holder.stdout], [], [], _PATIENCE_S)[0]:
            raise _NoView(f"a file system has not answered in {_PATIENCE_S:g} s")
        answer = holder.stdout.readline().decode(errors="replace").strip()
        if answer != overlay.READY:
            raise _NoView(answer)
        yield holder.pid
    finally:
        holder.kill()
        holder.stdin.close()
        holder.stdout.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            holder.wait(10)


def _prepare_for_landlock(run_folder: Path, root: Path, temporary: Path, reason: str) -> Protection:
    if not landlock.is_available():
        raise ConfigError(
            "the drill cannot keep the command from overwriting your files here. This machine allows no "
            f"copy-on-write view ({reason}), and has no Landlock of Linux 6.2 or later. Run the drill on "
            "another machine. Or point all of the script's output at a spare folder, and add --unprotected."
        )
    home, working_folder = Path.home().resolve(), Path.cwd()
    # Libraries write locks and compiled kernels to ~/.cache, also when they only load a model.
    working_copy.make([working_folder, home / ".cache"], root, scratch=run_folder.parent)
    working_copy.link_entries(temporary.parent, temporary)
    cwd = working_copy.path_below(root, working_folder)
    env = {"PWD": str(cwd), "HOME": str(working_copy.path_below(root, home))}
    advice = _LANDLOCK_ADVICE.format(reason=reason)
    if (path := landlock.users_file_in_shared_memory()) is not None:
        advice += f" To protect {path}, /dev/shm was read-only, but DataLoader workers need to write there."
    return Protection(entry.command_prefix(run_folder), env, cwd, advice)


def _remove(folder: Path) -> None:
    """Overlayfs leaves folders behind that not even their owner may list."""
    for parent, names, _ in os.walk(folder):
        for path in (os.path.join(parent, name) for name in names):
            if not os.path.islink(path):
                with contextlib.suppress(OSError):
                    os.chmod(path, 0o700)
    shutil.rmtree(folder, ignore_errors=True)
