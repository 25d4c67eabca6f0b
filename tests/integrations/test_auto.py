"""`preempt run --auto`, on programs that do not import `preempt`."""

import pytest

import preempt_auto
from tests.support.jobs import recorded

LIGHTNING = """
import os, sys, time, lightning, torch

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch, index):
        warn_in(self.global_step)
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

torch.manual_seed(0)
model, trainer = Model(), lightning.Trainer(max_steps=6, logger=False, enable_checkpointing=False)
trainer.fit(model, torch.utils.data.DataLoader(torch.randn(8, 1), shuffle=True))
"""
TRANSFORMERS = """
import os, sys, time, torch, transformers

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def forward(self, x):
        warn_in(trainer.state.global_step)
        return {"loss": self.layer(x).square().mean()}

torch.manual_seed(0)
args = transformers.TrainingArguments("out", max_steps=6, use_cpu=True, save_strategy="no", report_to="none")
model = Model()
trainer = transformers.Trainer(model, args, train_dataset=[{"x": x} for x in torch.randn(32, 1)])
trainer.train()
"""
HEAD = """
def warn_in(step):
    if step == 2 and "preempt.guard" in sys.modules:
        os.kill(os.getpid(), 12)
        sys.modules["preempt"].signals._registry.registry.flush()
"""
TAIL = 'print("result", model.layer.weight.item(), "preempt.guard" in sys.modules)\n'


@pytest.mark.parametrize(
    ("program", "preload"),
    [(LIGHTNING, "lightning"), (TRANSFORMERS, "transformers.trainer")],
    ids=["L", "HF"],
)
@pytest.mark.soak_cases("L")
def test_a_program_gets_the_callback_with_the_flag_and_nothing_without(sandbox, program, preload):
    pytest.importorskip(preload.partition(".")[0])
    (sandbox.folder / "train.py").write_text(HEAD + program + TAIL)
    plain = sandbox.start("preempt", "run", "--", "python", "train.py")
    job = sandbox.start("preempt", "run", "--auto", "--restart", "--", "python", "train.py")
    assert (plain.wait(200), job.wait(300)) == (0, 0), plain.output + job.output
    assert recorded(sandbox.folder, "resume", "step") == [0, 3] and "has seen no" not in job.output
    (result,) = (line for line in plain.output.splitlines() if line.startswith("result"))
    assert result.endswith("False") and result.replace("False", "True") in job.output


@pytest.mark.soak
@pytest.mark.parametrize("line", ["srun preempt run --auto --", "preempt run --auto -- srun"])
def test_on_slurm_the_job_is_requeued_and_resumes(slurm, line):
    (slurm.folder / "train.py").write_text(HEAD + LIGHTNING + TAIL)
    job = slurm.sbatch(f"#SBATCH --open-mode=append\n{line} python train.py\n")
    assert (job.wait(300), job.restarts) == ("COMPLETED", 1), job.output
    assert recorded(slurm.folder, "resume", "step")[:2] == [0, 3] and "has seen no" not in job.output


def test_it_says_if_no_trainer_turns_up(sandbox):
    job = sandbox.start("preempt", "run", "--auto", "--", "true")
    assert job.wait() == 0 and "--auto has seen no Lightning or Hugging Face Trainer" in job.output


def test_a_job_does_not_take_the_flag_of_the_job_that_submitted_it(monkeypatch):
    for name, value in {preempt_auto.ENV: "1", "_PREEMPT_JOB": "7", "SLURM_JOB_ID": "8"}.items():
        monkeypatch.setenv(name, value)
    assert preempt_auto.lightning_callbacks() == []
