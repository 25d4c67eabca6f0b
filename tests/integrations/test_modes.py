"""The four modes: on a real Slurm with Hydra, submitit and Lightning all loaded, and in single processes."""

import itertools
import os
import signal
import sys
from pathlib import Path

import pytest

import preempt
from preempt.config import MODES
from preempt.signals import owners
from tests.integrations.modes.trainer import fit
from tests.support.docs import python_blocks
from tests.support.internals import apply_mode
from tests.support.processes import warm_tasks

APP = Path(__file__).with_name("modes") / "app.py"
# Most of Lightning's import time, but not Lightning itself: these tests choose when that is imported.
PRELOAD = ("torchmetrics",)

ACTS = {
    "preempt": "preempt: saved step 3",
    "own": "own handler acts",
    "lightning": "Lightning saved step 3",
    "submitit": "Caught signal",
}
HOLDERS = {
    "managed": "preempt",
    "hands_off": "your handler or else Lightning",
    "lightning": "Lightning",
    "submitit": "submitit.core",
}


@pytest.mark.timeout(600)
def test_exactly_one_party_acts_and_requeues_once(slurm, sandbox):
    sweeps = {
        ("callback", "USR1"): ["managed", "lightning", "submitit"],
        ("callback", "USR2"): ["managed", "lightning", "submitit"],
        **{pair: ["hands_off"] for pair in itertools.product(("own", "stock"), ("USR1", "USR2"))},
    }
    launches = [
        sandbox.start(
            *("python", APP, "-m", "hydra/launcher=submitit_slurm", "hydra.launcher.timeout_min=10"),
            *(f"party={party}", f"preempt.signal={name}", f"preempt.mode={','.join(modes)}"),
            f"hydra.sweep.dir={party}-{name}",
            env=slurm.env | warm_tasks(PRELOAD),
        )
        for (party, name), modes in sweeps.items()
    ]
    cases = [(*sweep, mode, index) for sweep, modes in sweeps.items() for index, mode in enumerate(modes)]
    assert {(mode, name) for _, name, mode, _ in cases} == set(itertools.product(MODES, ("USR1", "USR2")))
    jobs = {}

    def folder(case):
        found = (slurm.folder / f"{case[0]}-{case[1]}").glob(".submitit/*/*_log.out")
        ids = [log.parent for log in found if log.parent.name.partition("_")[2] in ("", str(case[3]))]
        return ids[0] if ids else None

    def output(case):
        return "".join(path.read_text() for path in folder(case).glob("*_log.*")) if folder(case) else ""

    def warn_each():
        for case in cases:
            if case not in jobs and "holding" in output(case):
                jobs[case] = slurm.job(folder(case).name)
                jobs[case].signal(case[1])
        return len(jobs) == len(cases)

    slurm.poll(warn_each, lambda: [each.output for each in launches] + list(map(output, cases)), 300)
    for case, job in jobs.items():
        party, name, mode, _ = case
        assert (job.wait(240), job.restarts) == ("COMPLETED", 1), output(case)
        text = output(case)
        actor = {"managed": "preempt", "hands_off": "own" if party == "own" else "lightning"}.get(mode, mode)
        assert [who for who, line in ACTS.items() if line in text] == [actor], text
        assert len([call for call in slurm.requeues() if call.endswith(f" {job.id}")]) == 1
        assert text.count("signals: ") == text.count(f"signals: SIG{name} {HOLDERS[mode]}") == 2, text
        assert ("attempt 1 step" in text) == (actor in ("preempt", "lightning"))
        assert "attempt 1 step 0" not in text
    assert [launch.wait() for launch in launches] == [0] * 6, [launch.output for launch in launches]


def run(sandbox, function):
    """In a process that takes itself for a task of srun's."""
    task = {"NTASKS": 1, "PROCID": 0, "LOCALID": 0, "NODEID": 0, "JOB_NAME": "test"}
    env = {f"SLURM_{name}": value for name, value in task.items()}
    process = sandbox.call(function, env=env, preload=PRELOAD)
    assert process.wait() == 0, process.output
    return process.output


def test_a_lightning_imported_later_takes_a_signal_that_a_launcher_ignored(sandbox):
    def task():
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)
        for _ in range(2):
            apply_mode(preempt.Config(mode="hands_off"))
        assert not {"lightning", "pytorch_lightning", "submitit"} & sys.modules.keys()
        import pytorch_lightning
        from pytorch_lightning.plugins.environments import SLURMEnvironment

        assert SLURMEnvironment().requeue_signal == signal.SIGUSR2
        assert SLURMEnvironment(requeue_signal=signal.SIGUSR1).requeue_signal == signal.SIGUSR1
        fit(pytorch_lightning, lambda _: print("held by", owners()[signal.SIGUSR2]), max_steps=1)
        assert signal.getsignal(signal.SIGUSR2) is signal.SIG_IGN

    output = run(sandbox, task)
    assert "held by pytorch_lightning." in output
    assert output.count("preempt: signals: ") == 1


def mine(_signum, _frame):
    pass


def test_who_holds_the_signal_during_fit(sandbox):
    def task():
        import lightning
        from lightning.pytorch.plugins.environments import SLURMEnvironment

        def holders(mode, **options):
            apply_mode(preempt.Config(mode=mode))
            seen = {}
            fit(lightning, lambda _: seen.update(owners()), max_steps=1, **options)
            return [seen.get(each, "nobody").split(".")[0] for each in (signal.SIGUSR2, signal.SIGTERM)]

        made_earlier = SLURMEnvironment()
        assert holders("lightning", plugins=made_earlier) == ["lightning", "lightning"]
        assert holders("lightning", plugins=SLURMEnvironment(auto_requeue=False))[0] == "nobody"
        assert holders("submitit") == ["nobody", "nobody"]
        signal.signal(signal.SIGUSR2, mine)
        assert holders("hands_off")[0] == "tests"
        assert holders("lightning")[0] == "lightning"
        assert signal.getsignal(signal.SIGUSR2) is mine

    output = run(sandbox, task)
    for warning in (
        "this Trainer does not take SIGUSR2",
        "submitit does not hold",
        f"{__name__}.mine will not run",
    ):
        assert output.count(warning) == 1


def test_the_handlers_of_a_job_that_was_not_attached_are_moved_or_removed(sandbox):
    def task():
        import submitit

        os.environ.update(SUBMITIT_EXECUTOR="local")
        submitit.JobEnvironment()._handle_signals(None, None)
        apply_mode(preempt.Config(mode="submitit", signal="USR1"))
        assert owners()[signal.SIGUSR1].endswith("checkpoint_and_try_requeue")
        apply_mode(preempt.Config(mode="hands_off", signal="USR1"))
        assert owners() == {}

    run(sandbox, task)


def test_the_manuals_handler(sandbox):
    script = sandbox.folder / "handler.py"
    script.write_text(f"{python_blocks('docs/signals.md')[1]}\nsignal.raise_signal({int(signal.SIGUSR1)})")
    process = sandbox.start("python", script)
    assert process.wait() == 143
    assert "saving" in process.output
