"""The names that Hydra pickles when it submits a job: the resolver, and the type of the group's node.

They cannot be in `group`. Hydra runs that module anew each time that it looks for plug-ins, and pickle
refuses an object that has been defined again. Hydra skips a module whose name begins with an underscore.

Queued jobs and the checkpoints of release 0.1 look for these names here, so they must not move.
"""

from __future__ import annotations

from typing import Any

from preempt._hydra_schema import HOOKS, Options

__all__ = ["HOOKS", "Options", "resolve"]


def resolve(what: str, *, _node_: Any, _root_: Any) -> str:
    """Resolve `${preempt:run_dir}` or `${preempt:run_id}`. OmegaConf passes the other two arguments."""
    # This import is late, so that an app that does not use the resolver does not wait for it.
    from preempt.integrations._hydra import resolve

    return resolve(what, _node_._get_full_key(""), _root_)
