"""Hydra on a real Slurm: through the submitit launcher, and under plain sbatch."""

from pathlib import Path

import pytest

from tests.integrations.hydra.conftest import APP
from tests.integrations.lightning.conftest import PRELOAD
from tests.support.processes import PACED, ROOT, free_port, warm_tasks

LAUNCH = ("-m", "hydra/launcher=submitit_slurm")


def logs(folder):
    return "".join(path.read_text() for path in sorted(folder.rglob("*_log.*")))


def test_a_sweep_is_requeued_job_by_job_on_the_chosen_signal(app, slurm):
    # A limit of ten minutes or less makes every warning a timeout, of which the launcher allows none.
    options = ["preempt.signal=USR1", "hydra.launcher.timeout_min=5", "hydra.launcher.signal_delay_s=45"]
    folders = ["hydra.sweep.subdir=${preempt:run_dir}", "hydra.job.chdir=true"]
    sweep = app.start(
        *LAUNCH, *options, *folders, "guarded=true", "warn_at=2,null", env=slurm.env | warm_tasks()
    )
    slurm.poll(slurm.rows, lambda: sweep.output, 60)
    assert slurm.job(1).wait() == "COMPLETED", logs(slurm.folder)
    assert sweep.wait() == 0, sweep.output

    warned, calm = app.reports()
    assert warned["seen"] == [[0, 0], [0, 0], [0, 1], [0, 1]]
    assert calm["seen"] == [[0, 0]] * 4
    assert warned["output"] == warned["guard"] != calm["guard"] == calm["output"]
    assert warned["options"]["lead_s"] == 45
    assert slurm.requeues() == ["scontrol requeue Incomplete 1_0"]
    script = next(slurm.folder.rglob("1_submission.sh")).read_text()
    assert all(f"#SBATCH --{line}\n" in script for line in ("signal=USR1@45", "requeue", "open-mode=append"))


def test_jobs_with_no_guard_are_requeued_or_recorded_as_failed(app, slurm):
    options = ["preempt.signal=USR1", "hydra.launcher.timeout_min=5"]
    sweep = app.start(*LAUNCH, *options, "x=unguarded,bad", env=slurm.env)
    slurm.poll(slurm.rows, lambda: sweep.output, 60)
    assert [slurm.job(task).wait() for task in ("1_0", "1_1")] == ["COMPLETED", "FAILED"], logs(slurm.folder)
    assert sweep.wait() == 1
    assert "AssertionError: x is bad" in sweep.output
    assert [report["restarts"] for report in app.reports()] == [1]


def test_a_sweep_in_one_batch_job_resumes_where_it_was(app, slurm):
    # The second job is warned before its guard opens.
    sweep = "-m guarded=true preempt.signal=USR1 preempt.name=fit warn_at=null,0 hydra.job.chdir=true"
    job = slurm.sbatch(f"#SBATCH --open-mode=append\nsrun python {APP} {sweep}\n", env=warm_tasks())
    assert (job.wait(), job.restarts) == ("COMPLETED", 1), job.output
    first, second = app.reports()
    assert first["seen"] == [[0, 0]] * 4
    assert second["seen"] == [[0, 0], [0, 1], [0, 1], [0, 1]]
    assert Path(first["guard"]).parts[-2:] == ("warn_at=null", "fit")

    slurm.run("scontrol", "requeue", job.id)  # As Slurm may do with a job that has finished.
    job.wait_for_output("nothing is left to do", count=3)
    assert (job.wait(), job.restarts) == ("COMPLETED", 2)
    assert [report["seen"] for report in app.reports()] == [first["seen"], second["seen"]]


@pytest.mark.slurm(grace_s=8)
def test_under_plain_srun_the_group_brings_back_a_job_that_has_no_guard_yet(slurm):
    cases = ["x=prepares", "x=prepares preempt.mode=lightning", "x=handles preempt.mode=hands_off"]
    script = f"#SBATCH --open-mode=append\n#SBATCH --partition=cancel\nsrun python {APP} "
    jobs = [slurm.sbatch(f"{script}{words}\n", env=warm_tasks()) for words in cases]
    for job in jobs:
        job.wait_for_output("holding")
    slurm.run("sbatch", "-p", "high", "-N4", "--exclusive", "-o", "/dev/null", "--wrap", "true")
    for job in jobs:
        assert (job.wait(), job.restarts) == ("COMPLETED", 1), job.output
    assert len(slurm.requeues()) == 3


def test_a_dir_in_hydras_dated_folder_finds_its_run(app, slurm):
    words = "guarded=true preempt.signal=USR1 warn_at=2 'preempt.dir=${hydra:runtime.output_dir}/run'"
    dated = "'hydra.run.dir=out/${now:%H-%M-%S-%f}'"
    job = slurm.sbatch(f"#SBATCH --open-mode=append\nsrun python {APP} {words} {dated}\n", env=warm_tasks())
    assert (job.wait(), job.restarts) == ("COMPLETED", 1), job.output
    (report,) = app.reports()
    assert [restarts for _, restarts in report["seen"]] == [0, 0, 1, 1]


@pytest.mark.soak
def test_the_plain_example_keeps_its_output_folder(slurm):
    for name in ("slurm_examples", "conf"):
        (slurm.folder / name).symlink_to(ROOT / name)
    job = slurm.sbatch("slurm_examples/hydra_app.sbatch", "steps=200", env=PACED)
    job.wait_for_output("training from step 0")
    job.signal("USR1")
    assert (job.wait(), job.restarts) == ("COMPLETED", 1), job.output
    (log,) = (slurm.folder / "preempt-runs").rglob("hydra_app.log")
    assert log.read_text().count("training from step") == 2
    assert log.read_text().count("training from step 0") == 1
    assert "finished at step 200" in log.read_text()
    assert list(log.parent.glob("step-*"))


@pytest.mark.soak
def test_the_lightning_example_with_one_setting(slurm, sandbox):
    cases = [
        ("preempt.signal=USR1 hydra.launcher.nodes=2 epochs=14", "USR1"),
        ("preempt.mode=hands_off epochs=7", "USR2"),
    ]
    example = ROOT / "slurm_examples/train_hydra.py"
    launches = [
        sandbox.python(
            example,
            *LAUNCH,
            *settings.split(),
            f"hydra.sweep.dir={name}",
            env={**slurm.env, **PACED, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()},
            preload=PRELOAD,
        )
        for settings, name in cases
    ]
    jobs = {}

    def warn_each():
        for _, name in cases:
            for log in (slurm.folder / name).rglob("*_log.out"):
                if name not in jobs and "training from step 0" in log.read_text():
                    jobs[name] = slurm.job(log.parent.name)
                    jobs[name].signal(name)
        return len(jobs) == 2

    slurm.poll(warn_each, lambda: "".join(each.output for each in launches) + logs(slurm.folder), 180)
    for (_, name), launch in zip(cases, launches, strict=True):
        assert (jobs[name].wait(), jobs[name].restarts) == ("COMPLETED", 1), logs(slurm.folder / name)
        assert launch.wait() == 0, launch.output
        output = logs(slurm.folder / name)
        assert output.count("training from step") == 2
        assert output.count("finished at step") == 1
        assert ("preempt: resumed at step" in output) == (name == "USR1")
        assert ("all 2 ranks stop after step" in output) == (name == "USR1")
        assert ("hpc_ckpt_1.ckpt" in output) == (name == "USR2")
    assert len(slurm.requeues()) == 2
