"""What a checkpoint stores about the script, beside the snapshot of its variables.

The names of the fields and the names of the marks are part of the checkpoint format.
"""

from __future__ import annotations

import dataclasses
from typing import Any

Place = dict[str, Any]
"""Names one of the script's loops, and says where in it a resumed script goes on.

It has the keys of `RunningLoop.identity`, and these:

- `round`: a value of `Round`.
- `numbers`: how far each `range`, `enumerate` or the like in its head has counted.
- `is_own`: whether it is the script's own loop, and does not run over `guard.epochs` or `guard.batches`.
- `is_epochs`: whether it runs over `guard.epochs`.
- `is_goal`: whether it is the script's own loop, and a resumed script is back once it reaches this loop.
"""

# A mark is a copy of the script's small values at one line. These are the names of two of them.
# Each of the guard's loops that has ended has a mark too.
EPOCH_TOP = "the top of the epoch"
LOOPS_END = "the end of the loops"


@dataclasses.dataclass
class Notes:
    """All that a resumed script needs in order to find its way back to the place of the save."""

    places: list[Place] = dataclasses.field(default_factory=list)
    """The loops around the save, outermost first."""
    passed: list[Place] = dataclasses.field(default_factory=list)
    """The script's own outermost loops that had ended before the save."""
    passed_batches: list[Place] = dataclasses.field(default_factory=list)
    """The outermost loops over `guard.batches` that had ended before the save."""
    wrappers: list[Place] = dataclasses.field(default_factory=list)
    """The calls of `enumerate` and the like around `guard.batches` that are not in the head of a loop."""
    final: bool = False
    """Whether this is the checkpoint of a finished training."""
    saved_at: float = 0.0
    """The time of the save, from `time.time()`."""
    saving_line: tuple[str, int] | None = None
    """Which `guard.save()` has written the checkpoint, if any. See `Position.saving_line`."""
    marks: dict[str, bytes] = dataclasses.field(default_factory=dict)
    """By name: the small values at lines that a resumed script passes before it is back."""
    mark_on_arrival: str = ""
    """The name of the mark to apply if the resumed script goes on from a line above that of the save."""
    settings: dict[tuple[Any, ...], list[Any]] = dataclasses.field(default_factory=dict)
    """The settings of the tracked objects in the first attempt. See `loaded.Settings`."""
    refusal: str | None = None
    """Why the loops around the save cannot be resumed, if they cannot."""
    unsavable: dict[str, str] = dataclasses.field(default_factory=dict)
    """What had changed and could not be stored. See `Encoding.unsavable`."""
    names: dict[str, bool] = dataclasses.field(default_factory=dict)
    """The names in the script's source. See `renames.names_in_source`."""

    @property
    def goal(self) -> Place | None:
        """The script's own loop at whose head it goes on. None if it goes on in one of the guard's loops."""
        for place in self.places:
            if place["is_goal"]:
                return place
        return None

    @property
    def counts_batches(self) -> bool:
        """Whether something like `enumerate` or `islice` was wrapped around `guard.batches`."""
        if self.wrappers:
            return True
        return any(place["numbers"] and not place["is_own"] for place in self.places)
