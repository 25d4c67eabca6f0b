"""A program that puts itself under a run's protection, and then becomes the given command.

python -m preempt._tools.drill.protection.entry RUN_FOLDER COMMAND ...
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
class Settings:
    """They lie beside the run's folder, where no protected process can write."""

    store: str
    """The folder that takes what the command writes."""
    temporary: str
    """TMPDIR under Landlock."""
    holder: int | None = None
    """The process that holds the copy-on-write view, if there is one."""
    namespace: str | None = None
    """Tells that process from one with the same id on another node."""

    def write(self, run_folder: Path) -> None:
        _settings_file(run_folder).write_text(json.dumps(dataclasses.asdict(self)))


def _settings_file(run_folder: Path) -> Path:
    return run_folder.with_name(f"{run_folder.name}-protection.json")


def namespace_of(pid: int) -> str | None:
    try:
        return f"{socket.gethostname()} {os.readlink(f'/proc/{pid}/ns/mnt')}"
    except OSError:
        return None


def command_prefix(run_folder: Path | str) -> list[str]:
    return [sys.executable, "-m", __spec__.name, str(run_folder)]


def has_escaped(run_folder: Path) -> bool:
    """Whether the run has a protection, and this process is not under it."""
    try:
        os.close(os.open(_settings_file(run_folder), os.O_WRONLY))
    except OSError:
        return False
    return True


def enter(run_folder: Path) -> None:
    """Call this while the process has only one thread."""
    settings = Settings(**json.loads(_settings_file(run_folder).read_text()))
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
    working_folder = os.getcwd()
    for kind in ("user", "mnt"):
        theirs = f"/proc/{holder}/ns/{kind}"
        if os.readlink(theirs) != os.readlink(f"/proc/self/ns/{kind}"):
            with open(theirs, "rb") as namespace:
                kernel.call("setns", namespace.fileno(), 0)
    os.chdir(working_folder)


def become(command: list[str]) -> None:
    # Python ignores these two signals, and the command would inherit that.
    for signum in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(signum, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        sys.exit(f"preempt: {command[0]} cannot be run: {error.strerror}")


if __name__ == "__main__":
    enter(Path(sys.argv[1]))
    become(sys.argv[2:])
