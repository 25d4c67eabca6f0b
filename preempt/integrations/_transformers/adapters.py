"""Models with PEFT adapters, of which the Trainer saves the adapters alone.

Weights that train beside them would be lost, and what `model.add_adapter()` saves cannot be resumed at all.
So we add a file with all that training can change. It has the name of a whole model's file, which the Trainer
prefers to an adapter's, and loads without asking for the frozen weights.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from safetensors import safe_open
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, WEIGHTS_INDEX_NAME, WEIGHTS_NAME
from transformers.utils.peft_utils import ADAPTER_SAFE_WEIGHTS_NAME

from preempt._base.log import log
from preempt._checkpoint.files import is_being_written, write_file
from preempt._checkpoint.kinds import listed
from preempt.errors import CheckpointError

_WHOLE_MODELS = (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, WEIGHTS_NAME, WEIGHTS_INDEX_NAME)


def _names(trainer: Any) -> set[str]:
    configs = getattr(trainer.model, "peft_config", None)
    return set(configs) if isinstance(configs, dict) else set()


def _is_adapters(key: str, names: set[str]) -> bool:
    return not names.isdisjoint(key.split("."))


def save(trainer: Any, folder: Path) -> None:
    """After the Trainer has saved the model. FSDP and DeepSpeed have files of their own."""
    model, names = trainer.model, _names(trainer)
    if not (names and trainer.args.should_save) or trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
        return
    if any(is_being_written(folder / name) for name in _WHOLE_MODELS):
        return
    groups = trainer.optimizer.param_groups if trainer.optimizer else []
    changing = {id(each) for group in groups for each in group["params"]}  # Some may be frozen by now.
    changing |= {id(each) for each in model.parameters() if each.requires_grad}
    # Such as BatchNorm's. The large integer ones are quantized weights.
    changing |= {id(each) for each in model.buffers() if each.is_floating_point() or each.dim() == 0}
    state = {
        key: value.detach()
        for key, value in model.state_dict(keep_vars=True).items()
        if hasattr(value, "detach") and (id(value) in changing or _is_adapters(key, names))
    }
    write_file(state, folder / WEIGHTS_NAME)


def has_saved(trainer: Any, folder: Path) -> bool:
    return bool(_names(trainer)) and (folder / WEIGHTS_NAME).exists()


def check(trainer: Any, resumed: Path | None) -> None:
    """Name the trained weights that a checkpoint lacks: under FSDP, or if it was written without `save`."""
    names = _names(trainer)
    if not names or trainer.is_deepspeed_enabled:
        return
    trained = [key for key, each in trainer.model.named_parameters() if each.requires_grad]
    beside = [key for key in trained if not _is_adapters(key, names)]
    fix = "List their modules in the adapter's modules_to_save"
    if trainer.is_fsdp_enabled:
        if beside and trainer.is_world_process_zero():
            log.warning(
                "under FSDP the Trainer saves the adapter alone, so a resume may lose %s, which train beside "
                "it. %s.",
                listed(beside, 3),
                fix,
            )
    elif resumed is not None and not any((resumed / name).exists() for name in _WHOLE_MODELS):
        saved = set()
        for path in resumed.rglob(ADAPTER_SAFE_WEIGHTS_NAME):  # It may have biases and embeddings.
            with safe_open(path, "pt") as file:
                saved.update(file.keys())
        if saved and (lost := [key for key in beside if key not in saved]):
            raise CheckpointError(
                f"{resumed} has the adapter alone, and lacks {listed(lost, 3)}, which train beside it. "
                "Start a new run, whose checkpoints will hold them."
            )
