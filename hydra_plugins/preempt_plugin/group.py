"""Registers the group and its resolver. Every Hydra app imports this, so it loads next to nothing."""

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
OmegaConf.register_new_resolver("preempt", _schema.resolve, replace=True)
