"""The structured config behind Hydra's config group `preempt`.

Once our plug-in is installed, every Hydra app imports this module, even one that does not use `preempt`. So
it must import almost nothing.
"""

from __future__ import annotations

import dataclasses
from typing import Any

from preempt.config import ON_BY_DEFAULT, UNSET, Config

HOOKS = "hydra/callbacks/preempt"
"""The name of the config that adds our callback to Hydra."""
ONE_SIGNAL = "one job array has one --signal line. Launch once for each signal."
"""The end of the error for a sweep whose jobs have different values of `signal`."""


def _fields() -> list[tuple[str, Any, Any]]:
    """Return the name, the type and the default of each field."""
    # Choosing the group also brings in our callback.
    defaults_list = dataclasses.field(default_factory=lambda: [f"/{HOOKS}@_global_", "_self_"])
    fields: list[tuple[str, Any, Any]] = [("defaults", list[Any], defaults_list)]
    for option in dataclasses.fields(Config):
        # Each option starts as "not set", so that `attach` and the environment can still set it.
        not_set = UNSET if option.name in ON_BY_DEFAULT else None
        # The type is `Any`, because `Config` accepts several spellings of a value and gives the better error.
        fields.append((option.name, Any, not_set))
    return fields


Options = dataclasses.make_dataclass("Options", _fields())
Options.__module__ = __name__  # Otherwise pickle could not find the class.
