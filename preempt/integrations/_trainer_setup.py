"""What each framework's trainer says, through public names, of the training that it is about to begin."""

from __future__ import annotations

from typing import Any

from preempt._training.attempt import TrainerSetup

_OF_THE_IDENTITY = (
    *("learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon"),
    *("lr_scheduler_type", "seed", "data_seed"),
)
_OF_THE_CONTEXT = (
    *("num_train_epochs", "max_steps", "warmup_steps", "max_grad_norm", "label_smoothing_factor"),
    *("per_device_train_batch_size", "gradient_accumulation_steps"),
)


def describe(trainer: Any) -> TrainerSetup:
    return _of_lightning(trainer) if hasattr(trainer, "lightning_module") else _of_transformers(trainer)


def _of_lightning(trainer: Any) -> TrainerSetup:
    module = trainer.lightning_module
    length = {"max_epochs": trainer.max_epochs, "max_steps": trainer.max_steps}
    return TrainerSetup(
        model=module,
        identity={},
        arguments={**getattr(trainer.datamodule, "hparams", {}), **module.hparams, **length},
        data=None,
        data_behind=lambda loader: (
            trainer.datamodule if trainer.reload_dataloaders_every_n_epochs else loader
        ),
        optimizers=lambda: trainer.optimizers,
    )


def _of_transformers(trainer: Any) -> TrainerSetup:
    args = trainer.args
    return TrainerSetup(
        model=trainer.model,
        identity={name: getattr(args, name, None) for name in _OF_THE_IDENTITY},
        arguments={name: getattr(args, name, None) for name in _OF_THE_CONTEXT},
        data=trainer.train_dataset,
        data_behind=lambda _loader: None,
        optimizers=lambda: [trainer.optimizer],
    )
