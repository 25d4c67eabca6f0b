"""Prepares the protection of one run, and throws away what the run has written when it is over.

We first try to build the copy-on-write view. If this machine does not allow that, we fall back on Landlock.
If it has neither, the drill refuses to start.
"""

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

_VIEW_TIMEOUT_S = 60.0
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
    """How to start a command under the protection of a run. The defaults stand for no protection."""

    prefix: Sequence[str] = ()
    """The words to put before the command."""
    env: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The variables to add to the command's environment."""
    cwd: Path | None = None
    advice: str | None = None
    """What to tell the user if the command fails because a write was refused."""


class _ViewUnavailable(Exception):
    """The copy-on-write view cannot be built on this machine. The message says why."""


@contextlib.contextmanager
def protect(run_folder: Path, command: Sequence[str], env: Mapping[str, str]) -> Iterator[Protection]:
    """Prepare the protection for one run, and afterwards remove all that the command has written.

    All starts of the command within the block see each other's files, as the attempts of a job do. Raise
    `ConfigError` if this machine offers no way to protect the files.
    """
    with contextlib.ExitStack() as cleanup:
        # All runs use the same path here. A script may keep its working folder in the state that we compare.
        store = run_folder.with_name("files")
        store.mkdir()
        cleanup.callback(_remove_folder, store)
        # This is not in the scratch folder, whose path may be too long for a Unix socket.
        temporary = Path(tempfile.mkdtemp(prefix="preempt-"))
        cleanup.callback(_remove_folder, temporary)
        settings = entry.ProtectionSettings(str(store), str(temporary))
        try:
            holder = cleanup.enter_context(_hold_view(run_folder, store, command, env))
        except _ViewUnavailable as reason:
            protection = _prepare_for_landlock(run_folder, store / "copy", temporary, str(reason))
        else:
            settings = dataclasses.replace(settings, holder=holder, namespace=entry.namespace_of(holder))
            protection = Protection(entry.command_prefix(run_folder), advice=_VIEW_ADVICE)
        settings.write(run_folder)
        yield protection


@contextlib.contextmanager
def _hold_view(
    run_folder: Path, store: Path, command: Sequence[str], env: Mapping[str, str]
) -> Iterator[int]:
    """Start the process that builds and holds the view, and yield its id.

    It is killed at the end of the block.
    """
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
        readable, _, _ = select.select([holder.stdout], [], [], _VIEW_TIMEOUT_S)
        if not readable:
            raise _ViewUnavailable(f"a file system has not answered in {_VIEW_TIMEOUT_S:g} s")
        answer = holder.stdout.readline().decode(errors="replace").strip()
        if answer != overlay.READY:  # Any other line is the holder's error message.
            raise _ViewUnavailable(answer)
        yield holder.pid
    finally:
        holder.kill()
        holder.stdin.close()
        holder.stdout.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            holder.wait(10)


def _prepare_for_landlock(run_folder: Path, root: Path, temporary: Path, reason: str) -> Protection:
    """Copy the folders in which the command is likely to write to `root`.

    `reason` says why there is no view.
    """
    if not landlock.is_available():
        raise ConfigError(
            "the drill cannot keep the command from overwriting your files here. This machine allows no "
            f"copy-on-write view ({reason}), and has no Landlock of Linux 6.2 or later. Run the drill on "
            "another machine. Or point all of the script's output at a spare folder, and add --unprotected."
        )
    home = Path.home().resolve()
    working_folder = Path.cwd()
    # Libraries write locks and compiled kernels to ~/.cache, also when they only load a model.
    working_copy.make([working_folder, home / ".cache"], root, scratch=run_folder.parent)
    # The command gets a new TMPDIR. Through these links it can still read what is in the real one.
    working_copy.link_entries(temporary.parent, temporary)
    cwd = working_copy.path_below(root, working_folder)
    env = {"PWD": str(cwd), "HOME": str(working_copy.path_below(root, home))}
    advice = _LANDLOCK_ADVICE.format(reason=reason)
    path = landlock.users_file_in_shared_memory()
    if path is not None:
        advice += f" To protect {path}, /dev/shm was read-only, but DataLoader workers need to write there."
    return Protection(entry.command_prefix(run_folder), env, cwd, advice)


def _remove_folder(folder: Path) -> None:
    """Remove a folder with all in it.

    Overlayfs leaves folders that their owner may not list without a chmod.
    """
    for parent, names, _ in os.walk(folder):
        for name in names:
            path = os.path.join(parent, name)
            if not os.path.islink(path):  # chmod would follow a link, and change one of the user's folders.
                with contextlib.suppress(OSError):
                    os.chmod(path, 0o700)
    shutil.rmtree(folder, ignore_errors=True)
