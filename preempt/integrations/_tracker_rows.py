"""A file in the run's folder that has a row for everything that the script has logged to one tracker.

The file answers two questions for a resumed job:

1. Which rows may the tracker have missed, in an outage or at a kill? Those are sent again.
2. Which of the script's calls repeat the calls of an earlier attempt? After a kill, the job takes the steps
   since its last checkpoint once more. Their calls are left out.

The tracker's own steps cannot answer the second question, since a call may have no step, or the same step as
many other calls. So each row also has the guard's count of steps.

Each line of the file is a JSON object. A row of metrics has these keys:

- `steps` is the guard's count, and `step` is the tracker's step.
- `chose` says whether the script has passed that step itself.
- `keys` has the names of all logged values, and `numbers` has those values that JSON can hold.

Between the rows there are *notes*. Each has the key `unsent`, which says how many of the rows just above it
may not have reached the tracker.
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
    """The file of one tracker, as rank 0 uses it during one attempt.

    Errors of the disk are not raised. Without the file the tracker may have gaps, but training can go on.
    """

    def __init__(self, attempt: Attempt, tracker: str, run_id: str | None) -> None:
        """Read what earlier attempts have logged to the tracker's run. `run_id` is None until that exists."""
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
        """The `_content_of` each call that an earlier attempt has made."""

        earlier_id = stored_id(attempt.dir, tracker)
        if run_id is not None and run_id != earlier_id:
            store_id(attempt.dir, tracker, run_id)
        is_another_run = earlier_id is not None and earlier_id != run_id
        if is_another_run:
            log.warning(
                "this attempt logs to the %s run %s, and the one before to %s. To have one run, leave its "
                "start to the trainer, or use preempt.integrations.%s.",
                tracker,
                run_id,
                earlier_id,
                tracker,
            )
        with contextlib.suppress(OSError), self._path.open("r+") as file:
            if is_another_run:
                file.truncate()  # The rows belong to the other run.
            for line in file:
                with contextlib.suppress(ValueError):  # A kill may have cut the line short.
                    self._read_line(json.loads(line))

    def _read_line(self, line: Row) -> None:
        first_step = self._attempt.first_step
        if "unsent" in line:
            self._read_note(line)
            return
        self.unsent.append(line)
        if "keys" not in line:
            return  # The row is one of MLflow's parameters or tags.
        self.last_step = max(self.last_step, line["step"])
        self._ever_logged.add(_content_of(line))
        if line["steps"] >= first_step:
            self._ahead[_place_of(line)] += 1

    def _read_note(self, note: Row) -> None:
        self.last_note = note
        if note["unsent"] is not None:
            sent_rows = max(len(self.unsent) - note["unsent"], 0)
            del self.unsent[:sent_rows]
        if note.get("stopped_at") == self._attempt.first_step:
            # That attempt stopped at the very checkpoint from which we go on, so we repeat none of its calls.
            # Only the calls of an earlier, killed attempt that it had not reached yet are still ahead.
            self._ahead = collections.Counter(note["ahead"])

    def new_row(self, values: dict[str, Any], keys: list[str], step: int, *, chose: bool) -> Row | None:
        """Return the row for a call that the script makes now, or None if an earlier attempt has made it."""
        row = {"steps": self._attempt.steps, "step": step, "chose": chose, "keys": keys, "numbers": values}
        # On its way back to the place of the save, a script runs some lines again, such as the top of its
        # epoch. The guard's count is not the same as it was then, so we know these calls by their content.
        if self._attempt.script.is_on_the_way and _content_of(row) in self._ever_logged:
            return None
        place = _place_of(row)
        if self._ahead[place] > 0:
            self._ahead[place] -= 1
            return None
        return row

    def write(self, lines: list[Row]) -> None:
        """Append rows or notes to the file."""
        # The line break comes first, so that it ends a line that a kill has cut short.
        text = "".join(f"\n{json.dumps(line)}" for line in lines)
        with contextlib.suppress(OSError), open(self._path, "a", opener=_open_for_the_user_alone) as file:
            file.write(text)

    def write_note(self, unsent: int | None, **facts: Any) -> None:
        """Note how many of the latest rows the tracker may lack. None means that nothing new is known."""
        if self._attempt.has_stopped:
            facts["stopped_at"] = self._attempt.steps
            facts["ahead"] = {place: count for place, count in self._ahead.items() if count > 0}
        self.write([{"unsent": unsent, **facts}])


def _open_for_the_user_alone(path: str, flags: int) -> int:
    """Keep others from reading the file. A script may log its whole config, with a token in it."""
    return os.open(path, flags, 0o600)


def _place_of(row: Row) -> str:
    """Name a call by its place in the training. Its values do not count, as they may differ in a repeat."""
    chosen_step = row["step"] if row["chose"] else None
    return repr((row["steps"], row["keys"], chosen_step))


def _content_of(row: Row) -> int:
    """Name a call regardless of where it is made: by its step, or by its values if it has no step."""
    label = row["step"] if row["chose"] else row["numbers"]
    return hash(repr((row["keys"], label)))
