"""What queued jobs' pickles name. Hydra runs the other modules anew at each scan, which breaks pickling."""

from __future__ import annotations

from typing import Any

from preempt._hydra_schema import HOOKS, Options

__all__ = ["HOOKS", "Options", "resolve"]


def resolve(what: str, *, _node_: Any, _root_: Any, _parent_: Any = None) -> str:
    """`${preempt:run_dir}`. A job that version 0.1 has pickled gives no `_parent_`."""
    from preempt.integrations._hydra import resolve

    return resolve(what, _node_._get_parent() if _parent_ is None else _parent_, _root_)
