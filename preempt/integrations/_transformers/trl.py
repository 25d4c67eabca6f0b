"""Saves what TRL's trainers keep outside the Trainer's checkpoint. Nothing here imports TRL.

GRPO and RLOO generate completions for several steps at once, so a stop may come while some are still unused.
All of TRL's trainers also gather metrics between two logs.
"""

from __future__ import annotations

import collections
from typing import Any

from preempt.integrations._transformers import private


def capture(trainer: Any) -> dict[str, Any]:
    """Return this rank's own state. It is empty for a trainer that is not TRL's."""
    state = private.trl_state(trainer)
    if "metrics" in state:  # TRL keeps these in defaultdicts. We store plain dicts.
        state["metrics"] = {mode: dict(values) for mode, values in state["metrics"].items()}
    return state


def load(trainer: Any, saved: dict[str, Any]) -> None:
    """Restore what `capture` has returned."""
    state = dict(saved)
    if "metrics" in state:
        state["metrics"] = {
            mode: collections.defaultdict(list, values) for mode, values in state["metrics"].items()
        }
    private.load_trl_state(trainer, state)


def changing_reference_model(trainer: Any) -> Any:
    """Return the reference model if it follows the trained one, and so has to be saved, or else None."""
    if getattr(trainer.args, "sync_ref_model", False):
        return getattr(trainer, "ref_model", None)
    return None
