"""`preempt save` and `preempt stop`: a request is a file in the run's folder, and so is its answer.

A request names the attempt that it is meant for, so one that is left over never stops a later attempt.
"""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any

from preempt._base.json_files import read_json, write_json
from preempt._base.notice import Cause, Notice

FOLDER = "requests"


def send(run_dir: Path, attempt: int, action: str, *, requeue: bool = False) -> str:
    """Ask for "save" or "stop", and return the request's id."""
    request = os.urandom(6).hex()
    (run_dir / FOLDER).mkdir(exist_ok=True)
    write_json(
        _path(run_dir, request, "ask"),
        {"format": 1, "attempt": attempt, "action": action, "requeue": requeue},
    )
    return request


def reply(run_dir: Path, request: str) -> dict[str, Any] | None:
    """The answer, once there is one: `step` and `checkpoint`, or `error`. For a stop also `outcome`."""
    return read_json(_path(run_dir, request, "answer"))


def withdraw(run_dir: Path, request: str) -> None:
    for kind in ("ask", "answer"):
        _path(run_dir, request, kind).unlink(missing_ok=True)


class Mailbox:
    """The job's side, on rank 0."""

    def __init__(self, run_dir: Path, attempt: int) -> None:
        self._run_dir = run_dir
        self._attempt = attempt
        self._seen: set[str] = set()
        self._open: dict[str, str] = {}
        with contextlib.suppress(OSError):
            (run_dir / FOLDER).mkdir(exist_ok=True)  # Now, because NFS remembers that a name was missing.

    def collect(self) -> list[Notice]:
        """The new requests for this attempt."""
        new = []
        for path in (self._run_dir / FOLDER).glob("*.ask"):
            if path.stem not in self._seen and (request := read_json(path)):
                self._seen.add(path.stem)
                action = request.get("action")
                if request.get("attempt") == self._attempt and action in ("save", "stop"):
                    self._open[path.stem] = action
                    cause = Cause.REQUESTED if action == "stop" else None
                    requeue = cause is None or bool(request.get("requeue"))
                    new.append(Notice(cause, f"preempt {action}", requeue=requeue, requests=(path.stem,)))
        return new

    def answer_saves(self, requests: tuple[str, ...], **answer: Any) -> None:
        self._answer([request for request in requests if self._open.get(request) == "save"], answer)

    def answer_all(self, **answer: Any) -> None:
        self.collect()
        self._answer(list(self._open), answer)

    def _answer(self, requests: list[str], answer: dict[str, Any]) -> None:
        for request in requests:
            self._open.pop(request, None)
            with contextlib.suppress(OSError):
                write_json(_path(self._run_dir, request, "answer"), {"format": 1, **answer})


def _path(run_dir: Path, request: str, kind: str) -> Path:
    return run_dir / FOLDER / f"{request}.{kind}"
