"""Importing us changes nothing, and what a guard or a callback changes is undone when it has gone."""

import json
import sys
from pathlib import Path

JOB = Path(__file__).with_name("footprint_job.py")
START = "multiprocessing.process.BaseProcess.start"
# torch and Lightning change these themselves as they train, and import more of their modules.
OF_THE_LIBRARIES = {"environment", "exit hooks", "warnings"}
TRAIN = """
def train(guard):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    if guard:
        guard.resume(model=model, optimizer=optimizer)
    loader = torch.utils.data.DataLoader(torch.ones(2, 1), num_workers=1)
    for batch in guard.batches(loader) if guard else loader:
        model(batch).sum().backward()
        optimizer.step()
        if guard:
            guard.step()
train(None)
"""
FIT = """
import lightning, pytorch_lightning
from lightning.pytorch.demos.boring_classes import BoringModel
def fit(*callbacks):
    options = dict(max_steps=2, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    lightning.Trainer(accelerator="cpu", callbacks=list(callbacks), **options).fit(BoringModel())
fit()
"""


def changes(process):
    assert process.wait() == 0, process.output
    lines = [line for line in process.output.splitlines() if line.startswith("changed:")]
    return [set(json.loads(line.removeprefix("changed:"))) for line in lines]


def test_importing_preempt_changes_nothing(sandbox):
    libraries = "import multiprocessing.pool, multiprocessing.util, concurrent.futures.process"
    only_the_package = "import sys; assert [name for name in sys.modules if 'preempt' in name] == ['preempt']"
    process = sandbox.start(sys.executable, JOB, libraries, "import preempt", only_the_package)
    assert changes(process) == [set(), set()]


def test_a_guard_undoes_its_patches_as_it_closes(sandbox):
    steps = ("from preempt import *", "guard = Guard(dir='run')", "with guard: train(guard)")
    imported, made, closed = changes(sandbox.python(JOB, f"import torch\n{TRAIN}", *steps))
    assert imported - OF_THE_LIBRARIES == set()
    assert START in made and "os.kill" not in made
    assert closed - OF_THE_LIBRARIES == set()


def test_a_callback_undoes_its_patches_when_it_has_gone(sandbox):
    steps = (
        "from preempt.integrations.lightning import PreemptCallback",
        "callback = PreemptCallback(dir='run'); fit(callback)",
        "del callback",
    )
    imported, fitted, gone = changes(sandbox.python(JOB, FIT, *steps, preload=["lightning"]))
    assert imported - OF_THE_LIBRARIES == set()
    assert "lightning.pytorch.trainer.trainer.Trainer.fit" in fitted
    assert gone - OF_THE_LIBRARIES == set()
