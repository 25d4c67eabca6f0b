"""Looks for NaN and infinity in the weights that are being trained.

Each save does this, so that pruning can spare the last checkpoint from before the training diverged.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping

import torch

from preempt._checkpoint.encoding.codec import local_part
from preempt._checkpoint.encoding.digests import is_dense
from preempt._torch import private_api as private


def first_non_finite(weights: Mapping[str, torch.Tensor]) -> str | None:
    """Return the name of a weight that has a NaN or an infinity on this rank, or None if there is none.

    `isfinite` would allocate a tensor as large as each weight. Instead we test each weight's sum, which takes
    no memory, and we wait only once for each device.
    """
    by_device = defaultdict(list)
    for name, weight in weights.items():
        with contextlib.suppress(Exception):  # A tensor class that we cannot read must not fail the save.
            for data in _local_data(weight):
                by_device[data.device].append((name, data, data.sum().float()))
    for entries in by_device.values():
        sums_are_finite = torch.stack([total for _, _, total in entries]).isfinite().tolist()
        for (name, data, _), sum_is_finite in zip(entries, sums_are_finite, strict=True):
            # A sum of finite values can overflow, so we then look at the smallest and the largest value.
            if not sum_is_finite and not torch.stack(data.aminmax()).isfinite().all():
                return name
    return None


def _local_data(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yield the dense floating-point tensors that hold this rank's part of a weight."""
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return
    data = local_part(tensor).detach()
    if not is_dense(data):
        wrapped = private.wrapped_tensors(data)
        if wrapped is not None:
            inner_tensors, _ = wrapped
            for inner in inner_tensors:
                yield from _local_data(inner)
    elif data.is_complex():
        yield torch.view_as_real(data)
    elif data.is_floating_point() and data.numel() and data.element_size() > 1:  # float8 has no `sum`.
        yield data
