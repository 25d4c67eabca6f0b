"""Describes a trainer's next training, for the run's fingerprint. This uses public names only.

A fingerprint has two parts. The *identity* must be equal for a training to go on from a checkpoint. The
*context* may change, and only serves to tell apart trainings that have the same identity.
"""

from __future__ import annotations

from typing import Any

from preempt._training.attempt import TrainerSetup

# These are fields of transformers' `TrainingArguments`.
_IDENTITY_FIELDS = (
    "learning_rate",
    "weight_decay",
    "adam_beta1",
    "adam_beta2",
    "adam_epsilon",
    "lr_scheduler_type",
    "seed",
    "data_seed",
)
_CONTEXT_FIELDS = (
    "num_train_epochs",
    "max_steps",
    "warmup_steps",
    "max_grad_norm",
    "label_smoothing_factor",
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
)


def describe(trainer: Any) -> TrainerSetup:
    """Describe a trainer of either framework. A new framework needs a branch here."""
    if hasattr(trainer, "lightning_module"):
        return _describe_lightning(trainer)
    return _describe_transformers(trainer)


def _describe_lightning(trainer: Any) -> TrainerSetup:
    """Lightning has no optimizers and no data yet, so only the hyperparameters are known now."""

    def data_behind(loader: Any) -> Any:
        # A loader that is rebuilt every few epochs may have other data each time.
        if trainer.reload_dataloaders_every_n_epochs:
            return trainer.datamodule
        return loader

    module = trainer.lightning_module
    length = {"max_epochs": trainer.max_epochs, "max_steps": trainer.max_steps}
    return TrainerSetup(
        model=module,
        identity={},
        arguments={**getattr(trainer.datamodule, "hparams", {}), **module.hparams, **length},
        data=None,
        data_behind=data_behind,
        optimizers=lambda: trainer.optimizers,
    )


def _describe_transformers(trainer: Any) -> TrainerSetup:
    args = trainer.args
    return TrainerSetup(
        model=trainer.model,
        identity={name: getattr(args, name, None) for name in _IDENTITY_FIELDS},
        arguments={name: getattr(args, name, None) for name in _CONTEXT_FIELDS},
        data=trainer.train_dataset,
        data_behind=lambda _loader: None,
        optimizers=lambda: [trainer.optimizer],
    )
