"""Has DeepSpeed finish writing its files before we commit a checkpoint.

With `"decoupled": true`, an engine's `save_checkpoint` only hands the state to another process, and the
engine waits for that process in its next `step()`. We would commit a folder that is still being written.
The engine may be reached through Lightning, the Trainer, Accelerate or a script's own hook, so we wrap its
class while one of our saves runs.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from typing import Any

from preempt._base import private_names
from preempt._base.patches import wrapped
from preempt.errors import CheckpointError

_FINISH = "_commit_decoupled_checkpoint"


def waiting_for_deepspeed() -> contextlib.AbstractContextManager[Any]:
    """In the block, an engine's `save_checkpoint` returns only when its files are whole."""
    engine_class = getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", None)
    if engine_class is None:
        return contextlib.nullcontext()
    return wrapped(engine_class, "save_checkpoint", _save_and_wait)


def _save_and_wait(save: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
    has_such_a_writer = not private_names.missing(engine, ["checkpoint_engine.is_decoupled"])
    if not (has_such_a_writer and engine.checkpoint_engine.is_decoupled()):
        return save(engine, *args, **kwargs)
    if private_names.missing(engine, [_FINISH]):
        raise CheckpointError(
            "this version of DeepSpeed does not let us wait for its decoupled writer, so the checkpoint "
            'would be incomplete. Set "decoupled": false in its configuration.'
        )
    finish = getattr(engine, _FINISH)
    finish()  # The writer takes one save at a time, and the script may have begun one of its own.
    result = save(engine, *args, **kwargs)
    finish()
    return result
