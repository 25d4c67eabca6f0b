"""A file in the run's folder with a row for all that the script has logged to one tracker.

The file answers two questions for a resumed job. Which rows may the tracker have missed, in an outage or
at a kill? Those are sent again. And which of the script's calls repeat the calls of an earlier attempt?
Those are left out. The tracker's own steps cannot answer that, since a call may have no step, or the same
step as many others. So each row has the guard's step count.

Each line is a JSON object. A row of metrics has `steps` (the guard's), `step` (the tracker's), whether the
script `chose` that step, all its `keys`, and the values that JSON can hold as `numbers`. Between the rows
there are notes, each with `unsent`: how many of the rows just above it may not have reached the tracker.
"""

from __future__ import annotations

import collections
import contextlib
import json
import os
from typing import Any

from preempt._base.log import log
from preempt._base.own_files import PREFIX
from preempt._training.attempt import Attempt
from preempt.integrations._trackers import store_id, stored_id

Row = dict[str, Any]


class RowFile:
    """On rank 0, for one attempt. A disk that fails costs only the repairs, so its errors are not raised."""

    def __init__(self, attempt: Attempt, tracker: str, run_id: str | None) -> None:
        """Read what earlier attempts have logged to this run. `run_id` is None until the run exists."""
        self._attempt = attempt
        self._path = attempt.dir / f"{PREFIX}{tracker}-rows.jsonl"
        self.unsent: list[Row] = []
        """The rows of earlier attempts that may not have reached the tracker."""
        self.last_note: Row = {}
        self.last_step = -1
        """The highest step that earlier attempts have given the tracker."""
        self._ahead: collections.Counter[str] = collections.Counter()
        """The calls that were made after the checkpoint, and that the script will make again."""
        self._ever_logged: set[int] = set()

        earlier_id = stored_id(attempt.dir, tracker)
        if run_id is not None and run_id != earlier_id:
            store_id(attempt.dir, tracker, run_id)
        is_another_run = earlier_id not in (None, run_id)
        if is_another_run:
            log.warning(
                "this attempt logs to the %s run %s, and the one before to %s. To have one run, leave its "
                "start to the trainer, or use preempt.integrations.%s.",
                *(tracker, run_id, earlier_id, tracker),
            )
        with contextlib.suppress(OSError), self._path.open("r+") as file:
            if is_another_run:
                file.truncate()
            for line in file:
                with contextlib.suppress(ValueError):  # A kill may have cut the line short.
                    self._read(json.loads(line))

    def _read(self, line: Row) -> None:
        first_step = self._attempt.first_step
        if "unsent" in line:
            self.last_note = line
            if line["unsent"] is not None:
                del self.unsent[: max(len(self.unsent) - line["unsent"], 0)]
            if line.get("stopped_at") == first_step:
                # Nothing ran after that save, so only what was ahead of that attempt still is.
                self._ahead = collections.Counter(line["ahead"])
            return
        self.unsent.append(line)
        if "keys" in line:
            self.last_step = max(self.last_step, line["step"])
            self._ever_logged.add(_content(line))
            if line["steps"] >= first_step:
                self._ahead[_call(line)] += 1

    def new_row(self, values: dict[str, Any], keys: list[str], step: int, *, chose: bool) -> Row | None:
        """The row for a call that the script makes now, or None if an earlier attempt has made that call."""
        row = {"steps": self._attempt.steps, "step": step, "chose": chose, "keys": keys, "numbers": values}
        # On its way to the place of the save, a script passes lines again, such as the top of its epoch.
        if self._attempt.script.is_on_the_way and _content(row) in self._ever_logged:
            return None
        if self._ahead[_call(row)] > 0:
            self._ahead[_call(row)] -= 1
            return None
        return row

    def write(self, lines: list[Row]) -> None:
        # The line break comes first, so that it ends a line that was cut short.
        text = "".join(f"\n{json.dumps(line)}" for line in lines)
        with contextlib.suppress(OSError), open(self._path, "a", opener=_for_the_user_alone) as file:
            file.write(text)

    def write_note(self, unsent: int | None, **facts: Any) -> None:
        """Note how many of the latest rows the tracker may lack. None means that nothing new is known."""
        if self._attempt.has_stopped:
            facts |= {"stopped_at": self._attempt.steps, "ahead": +self._ahead}
        self.write([{"unsent": unsent, **facts}])


def _for_the_user_alone(path: str, flags: int) -> int:
    """A script may log its whole config as parameters, with a token among them."""
    return os.open(path, flags, 0o600)


def _call(row: Row) -> str:
    """Names a call by its place in the training. Its values may differ when it is repeated."""
    chosen_step = row["step"] if row["chose"] else None
    return repr((row["steps"], row["keys"], chosen_step))


def _content(row: Row) -> int:
    """Names a call wherever it is made: by its step, or by its values if it has no step."""
    label = row["step"] if row["chose"] else row["numbers"]
    return hash(repr((row["keys"], label)))
