"""Registers the config group `preempt` and its resolver.

Every Hydra app imports this, even one that does not use the group. So it must import very little.
"""

import inspect
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from hydra_plugins.preempt_plugin import _schema

_store = ConfigStore.instance()
_store.store(group="preempt", name="default", node=_schema.Options, provider="preempt")

# The group's defaults list includes this second config, which adds our callback to Hydra's.
_hooks_group, _, _hooks_name = _schema.HOOKS.rpartition("/")
_store.store(
    group=_hooks_group,
    name=_hooks_name,
    node={"hydra": {"callbacks": {"preempt": {"_target_": "preempt.integrations._hydra.Hooks"}}}},
    provider="preempt",
)

# OmegaConf 2.4 warns of `register_new_resolver`. In 2.3, `register_resolver` is another, older function.
_has_new_api = "replace" in inspect.signature(OmegaConf.register_resolver).parameters
_register: Any = OmegaConf.register_resolver if _has_new_api else OmegaConf.register_new_resolver
_register("preempt", _schema.resolve, replace=True)
