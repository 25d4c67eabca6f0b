"""Which start of a job a process belongs to, and which starts came before it.

Three parties can start a program again: Slurm, which starts the whole job; `preempt run`, which starts its
own command; and torchrun, which starts its own workers. A start's number has one part for each, as in
"2.1:5f3a.0". The name after a colon says which launcher has counted, because the count of one command says
nothing about the job's other commands.
"""

from __future__ import annotations

import dataclasses


@dataclasses.dataclass(frozen=True)
class Start:
    key: str | None
    """The same for all starts that one submission leads to. None if nothing will start it again."""
    number: str

    @property
    def is_first(self) -> bool:
        return not any(count for count, _launcher in _parts(self.number))

    @property
    def of_command(self) -> str:
        """The number without torchrun's part, so that a supervisor and its guards have the same."""
        return self.number.rpartition(".")[0]

    def follows(self, earlier: Start) -> bool:
        """Whether this is the same job, running the same work once more. A new job may go on training."""
        return self.key is not None and self.key == earlier.key and repeats(self.number, earlier.number)

    def includes(self, other: Start) -> bool:
        """Whether what `other` has done is part of this start, as an earlier command of the job is."""
        return self.key == other.key and not self.follows(other)


def number(slurm: int, *launchers: tuple[int, str]) -> str:
    """`launchers` has each one's count of restarts, and its name."""
    return ".".join([str(slurm), *(f"{count}:{name}" if name else str(count) for count, name in launchers)])


def slurm_count(number: str) -> int:
    return _parts(number)[0][0]


def repeats(later: str, earlier: str) -> bool:
    """Whether the start with the number `later` does the work of the one with `earlier` once more."""
    if not earlier or slurm_count(later) != slurm_count(earlier):
        return True
    for (count, launcher), (earlier_count, earlier_launcher) in zip(
        _parts(later), _parts(earlier), strict=False
    ):
        if launcher != earlier_launcher:
            return False
        if count != earlier_count:
            return count > earlier_count
    return False


def _parts(number: str) -> list[tuple[int, str]]:
    pairs = (part.partition(":") for part in number.split("."))
    return [(int(count), launcher) for count, _, launcher in pairs]
