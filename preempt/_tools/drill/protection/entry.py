"""A program that puts itself under a run's protection, and then replaces itself with the given command.

    python -m preempt._tools.drill.protection.entry RUN_FOLDER COMMAND ...

The command and all its descendants inherit the protection.
"""

from __future__ import annotations

import dataclasses
import json
import os
import signal
import socket
import sys
from pathlib import Path

from preempt._tools.drill.protection import kernel, landlock


@dataclasses.dataclass(frozen=True)
class ProtectionSettings:
    """What a process needs to know in order to enter a run's protection.

    The settings are kept in a file beside the run's folder, where no protected process can write.
    """

    store: str
    """The folder that takes what the command writes."""
    temporary: str
    """The folder that serves as TMPDIR under Landlock."""
    holder: int | None = None
    """The id of the process that holds the copy-on-write view, if there is a view."""
    namespace: str | None = None
    """The holder's `namespace_of`. It tells the holder from a process with the same id on another node."""

    def write(self, run_folder: Path) -> None:
        _settings_file(run_folder).write_text(json.dumps(dataclasses.asdict(self)))


def _settings_file(run_folder: Path) -> Path:
    return run_folder.with_name(f"{run_folder.name}-protection.json")


def namespace_of(pid: int) -> str | None:
    """Return this host's name with the id of the process's mount namespace, or None if we cannot see it."""
    try:
        return f"{socket.gethostname()} {os.readlink(f'/proc/{pid}/ns/mnt')}"
    except OSError:
        return None


def command_prefix(run_folder: Path | str) -> list[str]:
    """Return the words to put before a command so that it runs under the protection of this run."""
    return [sys.executable, "-m", __spec__.name, str(run_folder)]


def has_escaped(run_folder: Path) -> bool:
    """Return whether the run has a protection, and this process is not under it.

    Only such a process can open the settings for writing. For a run with no protection, the file is missing.
    """
    try:
        os.close(os.open(_settings_file(run_folder), os.O_WRONLY))
    except OSError:
        return False
    return True


def enter(run_folder: Path) -> None:
    """Put this process under the run's protection, or exit if that is not possible.

    Call this while the process has only one thread. A task on another node cannot join the copy-on-write
    view, so it uses Landlock.
    """
    settings = ProtectionSettings(**json.loads(_settings_file(run_folder).read_text()))
    if settings.holder is not None and namespace_of(settings.holder) == settings.namespace:
        _join_view(settings.holder)
    elif landlock.is_available():
        temporary = Path(settings.temporary)
        temporary.mkdir(mode=0o700, parents=True, exist_ok=True)  # Another node does not have it yet.
        os.environ["TMPDIR"] = settings.temporary
        landlock.allow_writes_only_in([run_folder, Path(settings.store), temporary])
    else:
        sys.exit(
            f"preempt: the drill cannot protect your files from a task on {socket.gethostname()}, which "
            "has no Landlock. Run the drill on the node itself, as in: srun preempt drill -- torchrun ..."
        )


def _join_view(holder: int) -> None:
    """Enter the namespaces of the process that holds the view.

    It has a user namespace only if it is not root.
    """
    working_folder = os.getcwd()
    view = os.open(f"/proc/{holder}/cwd", os.O_PATH)
    for kind in ("user", "mnt"):
        theirs = f"/proc/{holder}/ns/{kind}"
        if os.readlink(theirs) != os.readlink(f"/proc/self/ns/{kind}"):
            with open(theirs, "rb") as namespace:
                kernel.call("setns", namespace.fileno(), 0)
    # Entering has moved this process to the namespace's root folder. If the drill runs inside a `chroot`,
    # that is the machine's real root folder, and not the view.
    os.fchdir(view)
    os.close(view)
    os.chroot(".")
    os.chdir(working_folder)


def exec_command(command: list[str]) -> None:
    """Replace this process with the command."""
    # Python ignores these two signals, and the command would inherit that.
    for signum in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(signum, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        sys.exit(f"preempt: {command[0]} cannot be run: {error.strerror}")


if __name__ == "__main__":
    enter(Path(sys.argv[1]))
    exec_command(sys.argv[2:])
