"""Looks for NaN and infinity in the weights that are being trained."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping

import torch

from preempt._checkpoint.codec import local_part
from preempt._checkpoint.digests import is_dense
from preempt._torch import private_api as private


def local_data(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """The plain floating-point tensors that hold this rank's part of a weight."""
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return
    data = local_part(tensor).detach()
    if not is_dense(data):
        for inner in (private.wrapped_tensors(data) or [()])[0]:
            yield from local_data(inner)
    elif data.is_complex():
        yield torch.view_as_real(data)
    elif data.is_floating_point() and data.numel() and data.element_size() > 1:  # float8 has no sum.
        yield data


def first_non_finite(weights: Mapping[str, torch.Tensor]) -> str | None:
    """The name of a weight that is not finite, if any. It takes no memory, and waits once for a device."""
    by_device = defaultdict(list)
    for name, weight in weights.items():
        with contextlib.suppress(Exception):  # A tensor class that we cannot read must not cost the save.
            for data in local_data(weight):
                by_device[data.device].append((name, data, data.sum().float()))
    for found in by_device.values():
        finite = torch.stack([total for _, _, total in found]).isfinite().tolist()
        for (name, data, _), is_finite in zip(found, finite, strict=True):
            # The sum of finite values may have overflowed.
            if not is_finite and not torch.stack(data.aminmax()).isfinite().all():
                return name
    return None
