"""What a checkpoint holds beside the snapshot of the script's variables. The field names are stored."""

from __future__ import annotations

import dataclasses
from typing import Any

Place = dict[str, Any]
"""A `RunningLoop.identity`, with the `round` to go on in, the `numbers` of its counts, and its role."""

# The stored names of marks. Each loop that has ended has one too.
EPOCH_TOP = "the top of the epoch"
LOOPS_END = "the end of the loops"


@dataclasses.dataclass
class Notes:
    places: list[Place] = dataclasses.field(default_factory=list)
    """The loops around the save, outermost first."""
    passed: list[Place] = dataclasses.field(default_factory=list)
    """The script's own outermost loops that it had left by then."""
    passed_batches: list[Place] = dataclasses.field(default_factory=list)
    """The same for outermost loops over `guard.batches`."""
    wrappers: list[Place] = dataclasses.field(default_factory=list)
    """The counts around `guard.batches` that are not in the head of a loop."""
    final: bool = False
    saved_at: float = 0.0
    """The time of the save."""
    saving_line: tuple[str, int] | None = None
    """Which `guard.save()` has written the checkpoint, if any."""
    marks: dict[str, bytes] = dataclasses.field(default_factory=dict)
    """The small values at lines that a resumed script passes before it is back."""
    mark_on_arrival: str = ""
    """Set if the script is back at a line before that of the save."""
    settings: dict[tuple[Any, ...], list[Any]] = dataclasses.field(default_factory=dict)
    """See `loaded.Settings`."""
    refusal: str | None = None
    """Why the loops around the save cannot be resumed."""
    unsavable: dict[str, str] = dataclasses.field(default_factory=dict)
    """See `Encoding.unsavable`."""
    names: dict[str, bool] = dataclasses.field(default_factory=dict)
    """See `renames.names_in_source`."""

    @property
    def goal(self) -> Place | None:
        """The loop of the script's own at whose head it goes on, unless that is one of the guard's."""
        return next((place for place in self.places if place["is_goal"]), None)

    @property
    def counts_batches(self) -> bool:
        """Whether something like `enumerate` or `islice` was around the batches."""
        return bool(self.wrappers) or any(place["numbers"] and not place["is_own"] for place in self.places)
