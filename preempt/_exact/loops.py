"""Plain records of the user's loops, and the way back into them for a script that runs again from its top."""

from __future__ import annotations

from dataclasses import dataclass, field

from preempt._exact.rng import State


@dataclass
class Epochs:
    """The newest `epochs` loop."""

    loop: int = -1  # Its ordinal in the script.
    number: int = 0  # The epoch in progress, or else the next.
    inside: bool = False
    broken: bool = False  # Left by `break`.
    began_at: int = 0  # The step count when this epoch began.
    batched: int = 0  # Steps of this epoch that were taken inside a `batches` loop.
    loose_before: int | None = None  # Steps of the last epoch that were not.
    ended: dict[str, int] = field(default_factory=dict)  # This epoch's `batches` loops that are over.

    def loose(self, steps: int) -> int:
        return steps - self.began_at - self.batched if self.inside else 0

    def following(self, steps: int, *, broken: bool = False) -> Epochs:
        return Epochs(self.loop, self.number + 1, broken=broken, loose_before=self.loose(steps))


@dataclass(eq=False)
class Loop:
    """A `batches` loop that is running."""

    name: str
    until_step: int | None
    epochs: Epochs | None  # The epoch that it began in.
    began_at: int  # The step count then, or -1 if it goes on with an earlier pass.
    outermost: bool = (
        False  # It drew a batch first. Others are zipped with it, or held iterators in its body.
    )


@dataclass
class Place:
    """A place in the script: in a loop or straight after it, with the random state there."""

    steps: int
    rng: State
    name: str | None = None  # None for an `epochs` loop.
    until_step: int | None = None
    after: bool = True
    consumed: int | None = None  # After a `break`: the batches that led to a step.


@dataclass
class ResumePoint:
    """The way back to `place`. The loops before it, counted by name, were over and are empty now."""

    place: Place
    outside: dict[str, int]
    inside: dict[str, int]

    def state_dict(self) -> State:
        return {"place": dict(vars(self.place)), "outside": dict(self.outside), "inside": dict(self.inside)}

    @classmethod
    def from_state(cls, state: State) -> ResumePoint:
        return cls(Place(**state["place"]), dict(state["outside"]), dict(state["inside"]))


def plan(place: Place, epochs: Epochs, ended: dict[str, int], *, final: bool) -> ResumePoint:
    """The route to `place`, given the loops that are over outside any epoch."""
    outside = dict(ended)
    if place.name is not None and place.until_step is None and not epochs.inside:
        # Earlier loops of this name were earlier rounds of a `while`, which the script does not make again.
        rounds = outside.pop(place.name, 0)
        if final and place.after:
            outside = {name: count for name, count in outside.items() if count < rounds}
        elif place.after:
            outside[place.name] = 1
    if final and not epochs.inside:
        place = Place(place.steps, place.rng, place.name, place.until_step, after=False)
    return ResumePoint(place, outside, dict(epochs.ended))
