"""What TRL's trainers keep outside the Trainer's checkpoint. Nothing here imports TRL.

GRPO and RLOO generate completions for several steps at once, and all of them gather metrics between two logs.
"""

from __future__ import annotations

import collections
from typing import Any

from preempt.integrations._transformers import private


def capture(trainer: Any) -> dict[str, Any]:
    """This rank's own part."""
    state = private.trl_state(trainer)
    if "metrics" in state:
        state["metrics"] = {mode: dict(values) for mode, values in state["metrics"].items()}
    return state


def load(trainer: Any, saved: dict[str, Any]) -> None:
    metrics = {
        mode: collections.defaultdict(list, values) for mode, values in saved.get("metrics", {}).items()
    }
    private.load_trl_state(trainer, {**saved, **({"metrics": metrics} if metrics else {})})


def moving_reference(trainer: Any) -> Any:
    """The reference model, if it follows the trained one. Else each attempt builds the same again."""
    return getattr(trainer, "ref_model", None) if getattr(trainer.args, "sync_ref_model", False) else None
