"""Adapters, one a framework. Each is imported when first used, and only then needs its framework."""

from __future__ import annotations

import importlib

__all__ = ["lightning", "mlflow", "submitit", "transformers", "wandb"]


def __getattr__(name: str) -> object:
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
