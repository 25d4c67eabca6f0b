"""Registers the group and its resolver. Every Hydra app imports this, so it loads next to nothing."""

import inspect
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from hydra_plugins.preempt_plugin import _schema

_store = ConfigStore.instance()
_store.store(group="preempt", name="default", node=_schema.Options, provider="preempt")
_store.store(
    group=_schema.HOOKS.rpartition("/")[0],
    name=_schema.HOOKS.rpartition("/")[2],
    node={"hydra": {"callbacks": {"preempt": {"_target_": "preempt.integrations._hydra.Hooks"}}}},
    provider="preempt",
)
# OmegaConf 2.4 warns of `register_new_resolver`. In 2.3, `register_resolver` is another, older function.
_is_current = "replace" in inspect.signature(OmegaConf.register_resolver).parameters
_register: Any = OmegaConf.register_resolver if _is_current else OmegaConf.register_new_resolver
_register("preempt", _schema.resolve, replace=True)
