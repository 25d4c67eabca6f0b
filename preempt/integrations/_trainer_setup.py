"""What each framework's trainer says, through public names, of the training that it is about to begin."""

from __future__ import annotations

from typing import Any

from preempt._lifecycle.attempt import TrainerSetup

_TRAINING_ARGUMENTS = (
    *("learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon"),
    *("lr_scheduler_type", "warmup_steps", "seed", "data_seed"),
)


def describe(trainer: Any) -> TrainerSetup:
    return _of_lightning(trainer) if hasattr(trainer, "lightning_module") else _of_transformers(trainer)


def _of_lightning(trainer: Any) -> TrainerSetup:
    module = trainer.lightning_module
    hparams = {**getattr(trainer.datamodule, "hparams", {}), **module.hparams}
    length = {"max_epochs": trainer.max_epochs, "max_steps": trainer.max_steps}
    return TrainerSetup("fit", module, length, hparams, lambda: _defaults(trainer.optimizers))


def _of_transformers(trainer: Any) -> TrainerSetup:
    args = trainer.args
    given = {name: getattr(args, name, None) for name in _TRAINING_ARGUMENTS}
    given["lr_scheduler_type"] = getattr(given["lr_scheduler_type"], "value", None)
    length = {"num_train_epochs": args.num_train_epochs, "max_steps": args.max_steps}
    return TrainerSetup("train", trainer.model, length, given, lambda: _defaults([trainer.optimizer]))


def _defaults(optimizers: list[Any]) -> dict[str, Any]:
    """What the optimizers were made with. Loading a checkpoint changes only their groups."""
    return {
        f"optimizer {index}'s {name}": value
        for index, optimizer in enumerate(optimizers)
        for name, value in getattr(optimizer, "defaults", {}).items()
        if isinstance(value, float)
    }
