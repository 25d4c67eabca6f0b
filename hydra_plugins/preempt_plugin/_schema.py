"""What the plug-in registers. Hydra runs the other modules anew at each scan, which would break pickling."""

from __future__ import annotations

import dataclasses
from typing import Any

from preempt.config import UNSET, Config

HOOKS = "hydra/callbacks/preempt"

# Every field is Any, since `Config` takes several spellings of each and gives the better error.
Options = dataclasses.make_dataclass(
    "Options",
    [
        ("defaults", list[Any], dataclasses.field(default_factory=lambda: [f"/{HOOKS}@_global_", "_self_"])),
        *(
            (field.name, Any, UNSET if field.name == "save_every_s" else None)
            for field in dataclasses.fields(Config)
        ),
    ],
)
Options.__module__ = __name__


def resolve(what: str, *, _node_: Any, _root_: Any) -> str:
    """`${preempt:run_dir}`."""
    from preempt.integrations._hydra import resolve

    return resolve(what, _node_, _root_)
