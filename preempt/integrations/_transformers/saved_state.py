"""What the Trainer's own state in a checkpoint says of the run's length. A resume overrides that part."""

from __future__ import annotations

from transformers import TrainerState

from preempt._checkpoint.manager import Restored


def max_steps(restored: Restored) -> int:
    """The step at which the run was to end."""
    return int(TrainerState.load_from_json(str(restored.path / "trainer_state.json")).max_steps)


def has_ended_early(restored: Restored) -> bool:
    return "final" in restored.info and restored.step < max_steps(restored)
