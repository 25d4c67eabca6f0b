"""The ways that older releases of torch need, taken on any release. `.ci/matrix` runs the oldest itself."""

import sys
import types

import pytest
import torch

from preempt._base.patches import wrapped
from preempt._data import rng
from preempt._job.supervisor.site import launchers


@pytest.mark.parametrize("has_drawn", [False, True])
def test_a_random_state_that_dtensors_keep_apart_is_restored(monkeypatch, has_drawn):
    class Tracker:
        """As in torch 2.8, where only a GPU can have one."""

        def __init__(self, seed):
            self._states = {"parallel-rng": torch.tensor([seed])}

        rng_states = property(lambda self: self._states)

    module = types.SimpleNamespace(OffsetBasedRNGTracker=Tracker, _rng_tracker=Tracker(7), __spec__=None)
    monkeypatch.setitem(sys.modules, "torch.distributed.tensor._random", module)
    saved = rng.capture()
    module._rng_tracker.rng_states["parallel-rng"] += 1
    module._rng_tracker = Tracker(0) if has_drawn else None
    rng.restore(saved)
    assert (module._rng_tracker or Tracker(0)).rng_states["parallel-rng"] == 7
    assert Tracker(0).rng_states["parallel-rng"] == 0


def test_an_older_torchrun_waits_as_long_as_it_is_told_to(monkeypatch):
    class PContext:
        def close(self, death_sig=None, timeout=30):
            return timeout

    monkeypatch.setenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "999")
    wrapped(PContext, "close", launchers.close_in_time)
    assert [PContext().close(*args) for args in ((15,), (15, 5), ())] == [999, 5, 30]
