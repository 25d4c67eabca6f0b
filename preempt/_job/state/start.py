"""Numbers the starts of a job, and tells which start repeats the work of which.

Three parties can start a program again. Slurm starts the whole job, `preempt run` starts its own command, and
torchrun starts its own workers. A start's number has one count for each of them, in that order. For example,
"2.1:5f3a.0" means that Slurm has restarted the job twice, that the `preempt run` named 5f3a has since
restarted its command once, and that torchrun has restarted nothing.

The name after a colon says which launcher has counted. It is needed because a job may run several commands,
and a restart of one command does not repeat the work of the others.
"""

from __future__ import annotations

import dataclasses


@dataclasses.dataclass(frozen=True)
class Start:
    """One start of one job. The names of the fields are also keys in `finished.json`."""

    key: str | None
    """The same for all starts that one submission leads to. None if nothing will start it again."""
    number: str

    @property
    def is_first(self) -> bool:
        """Whether nobody has restarted anything yet."""
        return all(count == 0 for count, _launcher in _parts(self.number))

    @property
    def of_command(self) -> str:
        """The number without torchrun's part. It is the same for a supervisor and for the guards below it."""
        return self.number.rpartition(".")[0]

    def follows(self, earlier: Start) -> bool:
        """Whether this start belongs to the same job as `earlier`, and runs the same work once more.

        A new job never follows, because the user may have submitted it in order to train further.
        """
        is_the_same_job = self.key is not None and self.key == earlier.key
        return is_the_same_job and repeats(self.number, earlier.number)

    def includes(self, other: Start) -> bool:
        """Whether the work of `other` is part of this start, as that of the job's earlier commands is."""
        return self.key == other.key and not self.follows(other)


def number(slurm: int, *launchers: tuple[int, str]) -> str:
    """Make a start's number from Slurm's count of restarts, and each launcher's count and name."""
    parts = [str(slurm)]
    for count, name in launchers:
        parts.append(f"{count}:{name}" if name else str(count))
    return ".".join(parts)


def slurm_count(number: str) -> int:
    """Return how often Slurm had restarted the job before the start with this number."""
    count, _launcher = _parts(number)[0]
    return count


def repeats(later: str, earlier: str) -> bool:
    """Whether the start with the number `later` does the work of the one with `earlier` once more."""
    if not earlier or slurm_count(later) != slurm_count(earlier):
        return True  # Slurm runs the whole batch script again.
    for later_part, earlier_part in zip(_parts(later), _parts(earlier), strict=False):
        later_count, later_launcher = later_part
        earlier_count, earlier_launcher = earlier_part
        if later_launcher != earlier_launcher:
            return False  # These are two different commands.
        if later_count != earlier_count:
            return later_count > earlier_count
    return False


def _parts(number: str) -> list[tuple[int, str]]:
    """Split a start's number into each party's count and name. The name may be empty."""
    parts = []
    for part in number.split("."):
        count, _, launcher = part.partition(":")
        parts.append((int(count), launcher))
    return parts
