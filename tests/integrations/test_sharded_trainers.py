"""Lightning's FSDP and DeepSpeed strategies, and the `Trainer` under ZeRO, on Gloo.

The frameworks refuse these without a GPU, so their checks for one are patched out.
"""

import importlib.util

import pytest
import torch
from torch.distributed.fsdp import FullOptimStateDictConfig, FullStateDictConfig, FullyShardedDataParallel

import preempt
from tests.integrations.deepspeed_on_cpus import deepspeed_on_cpus
from tests.integrations.lightning.conftest import LightningJob
from tests.integrations.lightning.train import Model, pl
from tests.integrations.test_transformers import Jobs
from tests.support.events import at, signals
from tests.support.jobs import send

needs_deepspeed = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs deepspeed")


class Fsdp(pl.strategies.FSDPStrategy):
    def _setup_model(self, model):
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **self.kwargs)


class Summed(Model):
    """Its own digest needs whole weights."""

    def on_fit_end(self):
        shards = [getattr(each, "ds_tensor", each).detach().float() for each in self.parameters()]
        self.state_dict = lambda: dict(enumerate(shards))
        super().on_fit_end()


def fsdp(kind):
    # To "offload" from a CPU, torch copies nothing, and returns views of memory that it then frees.
    for config in (FullStateDictConfig, FullOptimStateDictConfig):
        config.offload_to_cpu = property(lambda _: False, lambda *_: None)
    return {"strategy": Fsdp(state_dict_type=kind, process_group_backend="gloo")}


def deepspeed(stage):
    deepspeed_on_cpus()
    pl.strategies.deepspeed.CUDAAccelerator = pl.accelerators.CPUAccelerator
    pl.strategies.deepspeed._validate_device_index_selection = lambda _: None
    library = importlib.import_module("deepspeed")
    start = library.initialize
    library.initialize = lambda args, **options: start(**options)  # `args` has the index of a GPU.
    strategy = pl.strategies.DeepSpeedStrategy(stage=stage, process_group_backend="gloo", overlap_comm=False)
    return {"strategy": strategy}


@pytest.mark.parametrize(
    "objects",
    [
        pytest.param(lambda: fsdp("full"), id="FSDP", marks=pytest.mark.soak),
        pytest.param(lambda: fsdp("sharded"), id="FSDP sharded"),
        pytest.param(lambda: deepspeed(2), id="ZeRO-2", marks=[needs_deepspeed, pytest.mark.soak]),
        pytest.param(lambda: deepspeed(3), id="ZeRO-3", marks=[needs_deepspeed, pytest.mark.soak]),
    ],
)
def test_lightning_resumes_exactly(sandbox, objects):
    job, spec = LightningJob(sandbox), {"objects": objects, "model": Summed, "epochs": 2, "monitor": None}
    job.run(send("USR2", 2), codes=[75, 75], one_scheduler=True, **spec)
    (checkpoint,) = sandbox.folder.rglob("step-2")
    if not any(checkpoint.rglob("*model_states.pt")):  # Those are DeepSpeed's.
        Model().load_state_dict(preempt.load(checkpoint, "model"))
    job.finishes_exactly(one_scheduler=True, resumes_at=2, **spec)


@needs_deepspeed
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.soak
def test_the_trainer_resumes_exactly(sandbox, stage):
    sizes = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    config = {"zero_optimization": {"stage": stage}, **dict.fromkeys(sizes, "auto")}
    jobs, how = Jobs(sandbox), {"args": {"deepspeed": config}, "size": 24, "before": deepspeed_on_cpus}
    stopped = {"name": "stopped", "events": [at(("step", 2), signals("USR2"))], **how}
    jobs.run({"name": "whole", **how}, stopped, codes=(75, 75))
    jobs.run({"name": "stopped", **how}, codes=(0, 0))
    assert jobs.resumed_at("stopped") == 2
    # Under ZeRO-3 the FLOPs in the log count only the weights that happen to be gathered. "losses" stays.
    jobs.assert_same("stopped", "whole", size=2, but=("notes", "log") if stage == 3 else ("notes",))
