"""What we know about the stages of WebDataset's pipelines that choose an order of samples.

A seeded stage counts its passes in an attribute `epoch`, which we save like any other counter. The other
stages take their seed from the clock, so no resume can find out which samples are left. We recognise the
stages by their attributes, and never import WebDataset.
"""

from __future__ import annotations

import sys
from typing import Any

from torch.utils.data import DataLoader

from preempt._data.loaders import parts

_CONSEQUENCE = "so a resumed run would repeat or miss samples of the interrupted epoch"


def find_unseeded(holder: object) -> str | None:
    """If a pipeline in this dataset or loader takes a seed from the clock, return a message with the fix."""
    for stage in _stages(holder):
        function_name = getattr(stage.get("f"), "__name__", None)  # A filter stage keeps its function in `f`.
        if function_name == "_shuffle" and _shuffles_by_the_clock(*stage["args"], **stage["kw"]):
            return (
                f"WebDataset's shuffle() takes its seed from the clock, {_CONSEQUENCE}. Use "
                "compose(wds.detshuffle(size, seed=0))."
            )
        picks_shards_by_the_clock = stage.get("deterministic") is False and len(stage["urls"]) > 1
        if function_name == "resampled_" or picks_shards_by_the_clock:
            return (
                f"WebDataset's resampled shards take their seed from the clock, {_CONSEQUENCE}. Begin the "
                "pipeline with wds.ResampledShards(urls, deterministic=True)."
            )
    return None


def _shuffles_by_the_clock(
    bufsize: int = 1000, initial: int = 100, rng: Any = None, seed: Any = None, handler: Any = None
) -> bool:
    """Judge the arguments of a `shuffle()` stage. The parameters are those of WebDataset's own function."""
    return bufsize > 1 and rng is None and seed is None


def count_pass(dataset: object) -> None:
    """Count a pass of persistent workers in the main process's copy of their stages.

    The workers count only in their own copies. But we save this one, and a resumed run's workers start from
    it.
    """
    for stage in _counting_stages(dataset):
        stage["epoch"] += 1


def may_shuffle_uncounted(holder: object) -> bool:
    """Return whether a pipeline would start over inside persistent workers if an epoch outlasts its data.

    It would then shuffle once more than `count_pass` knows.
    """
    for stage in _stages(holder):
        if any(_repeats_in_persistent_workers(member) for member in stage.get("pipeline", ())):
            return True
    return False


def _repeats_in_persistent_workers(loader: Any) -> bool:
    if not isinstance(loader, DataLoader) or not loader.persistent_workers:
        return False
    if not _counting_stages(loader.dataset):
        return False
    stages = _stages(loader.dataset)
    if any(stage.get("nshards") == sys.maxsize for stage in stages):
        return False  # The shards never run out, so no repeat ever begins.
    return any(stage.get("repetitions", 1) != 1 for stage in stages)


def _stages(holder: object) -> list[dict[str, Any]]:
    """Return the `vars()` of each stage and each pipeline in `holder`."""
    if "webdataset" not in sys.modules:
        return []
    return [
        parts.attributes(part) for _, part in parts.walk({"": holder}) if parts.is_from(part, "webdataset.")
    ]


def _counting_stages(dataset: object) -> list[dict[str, Any]]:
    """Return the `vars()` of each stage that seeds itself from a count of its passes."""
    return [stage for stage in _stages(dataset) if type(stage.get("epoch")) is int and "seed" in stage]
