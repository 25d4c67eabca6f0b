"""What queued jobs' pickles name. Hydra runs the other modules anew at each scan, which breaks pickling."""

from __future__ import annotations

from typing import Any

from preempt._hydra_schema import HOOKS, Options

__all__ = ["HOOKS", "Options", "resolve"]


def resolve(what: str, *, _node_: Any, _root_: Any) -> str:
    """`${preempt:run_dir}` and `${preempt:run_id}`."""
    from preempt.integrations._hydra import resolve

    return resolve(what, _node_._get_full_key(""), _root_)
