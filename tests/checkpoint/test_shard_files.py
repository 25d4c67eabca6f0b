"""Shards that are laid out alike share their headers, when they are written and when they are read."""

import gc
import io

import pytest
import torch

from preempt.checkpoint import sharded
from preempt.checkpoint.lazy_files import LazyFiles
from preempt.checkpoint.outline import TensorFiles
from preempt.checkpoint.transfer import Transfer
from preempt.errors import CheckpointError


def test_tensors_of_one_size_keep_their_own_type_layout_and_values(tmp_path):
    kinds = [
        lambda: torch.randn(4, 6),
        lambda: torch.randn(6, 4),
        lambda: torch.randn(6, 4).t(),
        lambda: torch.randint(99, (4, 6), dtype=torch.int32),
        lambda: torch.randn(4, 3, dtype=torch.complex64),
        lambda: torch.randn(4, 3, dtype=torch.complex64).conj(),
        lambda: torch.randn(24)[:12],
        lambda: torch.randn(24)[12:],
        lambda: torch.randn(()),
        lambda: torch.randn(0, 6),
    ]
    tensors, writing = (
        [make() for make in kinds for _ in range(2)] + [make() for make in kinds],
        TensorFiles(),
    )
    written = [b"".join(map(bytes, Transfer().to_host(writing.parts(each)))) for each in tensors]
    (path := tmp_path / "shards").write_bytes(b"".join(written))
    reading, start = LazyFiles(), 0
    for tensor, data in zip(tensors, written, strict=True):
        ours = reading.read(reading.open_tensor(path, range(start, start + len(data))))
        for found in (ours, torch.load(io.BytesIO(data))):
            torch.testing.assert_close(found, tensor, rtol=0, atol=0, check_stride=True)
        start += len(data)
    reading.close()


@pytest.mark.parametrize("was_on", [True, False])
def test_a_load_that_fails_leaves_the_garbage_collector_as_it_was(tmp_path, request, was_on):
    request.addfinalizer(gc.enable)
    (gc.enable if was_on else gc.disable)()
    with pytest.raises(CheckpointError, match="metadata"):
        sharded.load({"weight": torch.ones(2)}, tmp_path)
    assert gc.isenabled() == was_on
