"""Carries `preempt save` and `preempt stop` to a running job.

The command runs on a login node, and all that it surely shares with the job is the run's folder. So a request
is a file there, `requests/<id>.ask`, and the job answers with `requests/<id>.answer`.

A request names the attempt that it is meant for. So a request that is left over never stops a later attempt.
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
    """Ask an attempt to "save" or to "stop", and return the request's id."""
    request = os.urandom(6).hex()
    (run_dir / FOLDER).mkdir(exist_ok=True)
    contents = {"format": 1, "attempt": attempt, "action": action, "requeue": requeue}
    write_json(_path(run_dir, request, "ask"), contents)
    return request


def reply(run_dir: Path, request: str) -> dict[str, Any] | None:
    """Return the job's answer, or None if there is none yet.

    An answer has `step` and `checkpoint`, or else `error`. If the attempt has ended, it also has `outcome`.
    """
    return read_json(_path(run_dir, request, "answer"))


def withdraw(run_dir: Path, request: str) -> None:
    """Remove a request and its answer."""
    for kind in ("ask", "answer"):
        _path(run_dir, request, kind).unlink(missing_ok=True)


class Mailbox:
    """The job's side, on rank 0. It turns requests into notices, and writes the answers."""

    def __init__(self, run_dir: Path, attempt: int) -> None:
        self._run_dir = run_dir
        self._attempt = attempt
        self._seen: set[str] = set()
        """The ids of all requests that we have read."""
        self._unanswered: dict[str, str] = {}
        """The action of each request that waits for its answer, by the request's id."""
        # Make the folder now. If we looked for it while it was missing, NFS would remember that.
        with contextlib.suppress(OSError):
            (run_dir / FOLDER).mkdir(exist_ok=True)

    def collect(self) -> list[Notice]:
        """Return a notice for each new request to this attempt."""
        notices = []
        for path in (self._run_dir / FOLDER).glob("*.ask"):
            request = path.stem
            if request in self._seen:
                continue
            contents = read_json(path)
            if not contents:
                continue
            self._seen.add(request)
            action = contents.get("action")
            if contents.get("attempt") == self._attempt and action in ("save", "stop"):
                self._unanswered[request] = action
                notices.append(_notice_for(request, contents))
        return notices

    def answer_saves(self, requests: tuple[str, ...], **answer: Any) -> None:
        """Answer those of `requests` that asked for a save. A stop is answered when the attempt ends."""
        saves = [request for request in requests if self._unanswered.get(request) == "save"]
        self._answer(saves, answer)

    def answer_all(self, **answer: Any) -> None:
        """Answer every request that waits, including those that have only just come."""
        self.collect()
        self._answer(list(self._unanswered), answer)

    def _answer(self, requests: list[str], answer: dict[str, Any]) -> None:
        for request in requests:
            self._unanswered.pop(request, None)
            with contextlib.suppress(OSError):
                write_json(_path(self._run_dir, request, "answer"), {"format": 1, **answer})


def _notice_for(request: str, contents: dict[str, Any]) -> Notice:
    if contents["action"] == "save":
        return Notice(None, "preempt save", requests=(request,))
    requeue = bool(contents.get("requeue"))
    return Notice(Cause.REQUESTED, "preempt stop", requeue=requeue, requests=(request,))


def _path(run_dir: Path, request: str, kind: str) -> Path:
    return run_dir / FOLDER / f"{request}.{kind}"
