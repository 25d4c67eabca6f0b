"""The stages of WebDataset's pipelines that choose an order. Nothing here imports WebDataset.

The seeded ones count their passes in an attribute `epoch`, which is saved like any other counter. The others
take their seed from the clock, so no resume can find the samples that are left.
"""

from __future__ import annotations

import sys
from typing import Any

from torch.utils.data import DataLoader

from preempt._data import parts

_LOST = "so a resumed run would repeat or miss samples of the interrupted epoch"
_RESAMPLE = "Begin the pipeline with wds.ResampledShards(urls, deterministic=True)."


def _stages(holder: object) -> list[dict[str, Any]]:
    """The attributes of each stage and pipeline in `holder`."""
    found = parts.walk({"": holder}) if "webdataset" in sys.modules else ()
    return [parts.attributes(part) for _, part in found if parts.is_from(part, "webdataset.")]


def _counting(dataset: object) -> list[dict[str, Any]]:
    return [stage for stage in _stages(dataset) if type(stage.get("epoch")) is int and "seed" in stage]


def count_pass(dataset: object) -> None:
    """Count a pass of persistent workers in our copy of their stages, from which a resumed run's start."""
    for stage in _counting(dataset):
        stage["epoch"] += 1


def find_unseeded(holder: object) -> str | None:
    """Why the pipelines in a dataset or a loader cannot be resumed, and the fix."""
    for stage in _stages(holder):
        function = getattr(stage.get("f"), "__name__", None)
        if function == "_shuffle" and _shuffles_by_the_clock(*stage["args"], **stage["kw"]):
            return (
                f"WebDataset's shuffle() takes its seed from the clock, {_LOST}. Use "
                "compose(wds.detshuffle(size, seed=0))."
            )
        if function == "resampled_" or (stage.get("deterministic") is False and len(stage["urls"]) > 1):
            return f"WebDataset's resampled shards take their seed from the clock, {_LOST}. {_RESAMPLE}"
    return None


def may_shuffle_uncounted(holder: object) -> bool:
    """Whether a pipeline would start over inside persistent workers, if an epoch outlasts its data."""
    loaders = (loader for stage in _stages(holder) for loader in stage.get("pipeline", ()))
    return any(map(_repeats_in_persistent_workers, loaders))


def _shuffles_by_the_clock(
    bufsize: int = 1000, initial: int = 100, rng: Any = None, seed: Any = None, handler: Any = None
) -> bool:
    return bufsize > 1 and rng is None and seed is None


def _repeats_in_persistent_workers(loader: Any) -> bool:
    if not (isinstance(loader, DataLoader) and loader.persistent_workers and _counting(loader.dataset)):
        return False
    stages = _stages(loader.dataset)
    endless = any(stage.get("nshards") == sys.maxsize for stage in stages)  # Then no repeat ever begins.
    return not endless and any(stage.get("repetitions", 1) != 1 for stage in stages)
