"""What Hydra pickles when it submits a job: the resolver, and the type of the group's node.

Hydra runs the plug-in's other modules anew at each scan, which would break the pickling of their names. A
checkpoint of release 0.1 that holds a Hydra config looks for `Options` here too.
"""

from __future__ import annotations

from typing import Any

from preempt._hydra_schema import HOOKS, Options

__all__ = ["HOOKS", "Options", "resolve"]


def resolve(what: str, *, _node_: Any, _root_: Any) -> str:
    """`${preempt:run_dir}` and `${preempt:run_id}`."""
    from preempt.integrations._hydra import resolve

    return resolve(what, _node_._get_full_key(""), _root_)
