"""Real write errors: a limit on file size stands in for a full disk."""

import ctypes
import os
import resource

import pytest
import torch

from preempt.errors import CheckpointError
from tests.checkpoint.helpers import Run

run = Run("run", keep=1)
run.save(1, state={"value": 1})

limits = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
state = {"value": torch.ones(1 << 20)}
for attempt in (lambda: run.save(2, state=state), lambda: run.start(2, state=state).result(30)):
    with pytest.raises(
        CheckpointError, match=f"step-2: .*File too large: '{run.folder}/.*state-tensors-1.bin'"
    ):
        attempt()
    assert (run.names(), run.value()) == (["step-1"], 1)
resource.setrlimit(resource.RLIMIT_FSIZE, limits)

if os.geteuid() == 0:  # Permissions bind root only once this process has given up its capabilities.
    version_3 = (ctypes.c_uint32 * 2)(0x20080522, 0)
    assert ctypes.CDLL(None).capset(version_3, (ctypes.c_uint32 * 6)()) == 0

run.folder.chmod(0o555)
with pytest.raises(CheckpointError, match=f"{run.folder} cannot hold checkpoints: .*Permission denied"):
    run.value()
with pytest.raises(CheckpointError, match=f"could not save {run.folder}/step-2: .*Permission denied"):
    run.save(2, state={"value": 2})
run.folder.chmod(0o755)

# A checkpoint that we may not read is neither damaged nor absent.
(run.folder / "step-1").chmod(0)
with pytest.raises(CheckpointError, match=r"could not load .*step-1: .*Permission denied"):
    run.value()
(run.folder / "step-1").chmod(0o755)
assert run.value() == 1
