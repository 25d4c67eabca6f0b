"""The Hydra group's node. Every Hydra app imports this through the plug-in, so it loads next to nothing."""

from __future__ import annotations

import dataclasses
from typing import Any

from preempt.config import ON_BY_DEFAULT, UNSET, Config

HOOKS = "hydra/callbacks/preempt"
ONE_SIGNAL = "one job array has one --signal line. Launch once for each signal."

# Every field is Any, since `Config` takes several spellings of each and gives the better error.
Options = dataclasses.make_dataclass(
    "Options",
    [
        ("defaults", list[Any], dataclasses.field(default_factory=lambda: [f"/{HOOKS}@_global_", "_self_"])),
        *(
            (field.name, Any, UNSET if field.name in ON_BY_DEFAULT else None)
            for field in dataclasses.fields(Config)
        ),
    ],
)
Options.__module__ = __name__
