"""Saves all that trains in a model with PEFT adapters, such as LoRA. In this module, "adapter" means those.

Of such a model, the Trainer saves the adapters alone. Weights that train beside them would be lost, and what
it saves after `model.add_adapter()` cannot be resumed at all. So we add a file with all that training can
change. That file has the name of a whole model's file. The Trainer prefers it to an adapter's file, and loads
it without asking for the frozen weights.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from safetensors import safe_open
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, WEIGHTS_INDEX_NAME, WEIGHTS_NAME
from transformers.utils.peft_utils import ADAPTER_SAFE_WEIGHTS_NAME

from preempt._base.log import listed, log
from preempt._checkpoint.disk.files import is_being_written, write_file
from preempt.errors import CheckpointError

_WHOLE_MODEL_FILES = (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, WEIGHTS_NAME, WEIGHTS_INDEX_NAME)


def save(trainer: Any, folder: Path) -> None:
    """Add our file to `folder` if the model needs it. Call this after the Trainer has saved the model."""
    adapter_names = _adapter_names(trainer)
    if not adapter_names or not trainer.args.should_save:
        return
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:  # These have files of their own.
        return
    if any(is_being_written(folder / name) for name in _WHOLE_MODEL_FILES):
        return
    changing = _ids_of_changing_tensors(trainer)
    state = {}
    for key, value in trainer.model.state_dict(keep_vars=True).items():
        is_needed = id(value) in changing or _belongs_to_adapter(key, adapter_names)
        if is_needed and hasattr(value, "detach"):
            state[key] = value.detach()
    write_file(state, folder / WEIGHTS_NAME)


def _ids_of_changing_tensors(trainer: Any) -> set[int]:
    """Return the `id` of each weight and buffer that training may have changed."""
    model = trainer.model
    ids = {id(weight) for weight in model.parameters() if weight.requires_grad}
    if trainer.optimizer:
        for group in trainer.optimizer.param_groups:  # Some of these may have trained, and be frozen by now.
            ids.update(map(id, group["params"]))
    # Buffers change too, as BatchNorm's do. But large buffers of integers are quantized weights.
    ids.update(id(buffer) for buffer in model.buffers() if buffer.is_floating_point() or buffer.dim() == 0)
    return ids


def is_in(trainer: Any, folder: Path) -> bool:
    """Return whether a checkpoint has the file that `save` adds."""
    return bool(_adapter_names(trainer)) and (folder / WEIGHTS_NAME).exists()


def check(trainer: Any, restored_folder: Path | None) -> None:
    """Warn if checkpoints will lack weights that train, and raise an error if the restored one lacks them."""
    adapter_names = _adapter_names(trainer)
    if not adapter_names or trainer.is_deepspeed_enabled:
        return
    trained = [key for key, weight in trainer.model.named_parameters() if weight.requires_grad]
    beside_adapters = [key for key in trained if not _belongs_to_adapter(key, adapter_names)]
    if trainer.is_fsdp_enabled:
        if beside_adapters and trainer.is_world_process_zero():
            log.warning(
                "under FSDP the Trainer saves the adapter alone, so a resume may lose %s, which train beside "
                "it. List their modules in the adapter's modules_to_save.",
                listed(beside_adapters, 3),
            )
    elif restored_folder is not None:
        _refuse_if_lacking(restored_folder, beside_adapters)


def _refuse_if_lacking(folder: Path, keys: list[str]) -> None:
    """Raise an error if a checkpoint was written without `save`, and so lacks some of these weights."""
    if any((folder / name).exists() for name in _WHOLE_MODEL_FILES):
        return
    saved_keys = set()
    for path in folder.rglob(ADAPTER_SAFE_WEIGHTS_NAME):  # An adapter's file may have biases and embeddings.
        with safe_open(path, "pt") as file:
            saved_keys.update(file.keys())
    lost = [key for key in keys if key not in saved_keys]
    if saved_keys and lost:
        raise CheckpointError(
            f"{folder} has the adapter alone, and lacks {listed(lost, 3)}, which train beside it. "
            "Start a new run, whose checkpoints will hold them."
        )


def _adapter_names(trainer: Any) -> set[str]:
    configs = getattr(trainer.model, "peft_config", None)
    return set(configs) if isinstance(configs, dict) else set()


def _belongs_to_adapter(key: str, adapter_names: set[str]) -> bool:
    """PEFT puts the adapter's name into the key of each of its weights."""
    return not adapter_names.isdisjoint(key.split("."))
