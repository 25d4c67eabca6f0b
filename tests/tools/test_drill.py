"""The drill, on scripts that are right and scripts that are wrong in the usual ways."""

import signal
import sys

import pytest

from preempt._tools.drill.instructions import FOLDER_VARIABLE
from tests.integrations.lightning.conftest import PRELOAD
from tests.support.processes import ROOT, wait_for
from tests.tools.conftest import HERE

ONE_STOP = ("--stops", 1)
NAMED = {"PREEMPT_TRACK": "named"}


def files(folder):
    found = (path for path in folder.rglob("*") if "logs" not in path.parts)
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in found}


def test_a_right_script_is_exact_and_its_own_files_are_untouched(cli, sandbox):
    (sandbox.folder / "real").mkdir()
    (sandbox.folder / "real/record.jsonl").write_text("the real run's")
    (sandbox.folder / "best.pt").write_text("a week of compute")
    before = files(sandbox.folder)
    forgotten = ("no-scheduler", "no-ema", "no-noise", "own-count")
    env = {"PREEMPT_DIR": "real"}
    report = cli.drill("best", "scratch-copy", *forgotten, size=2, code=0, env=env, protected=True)
    assert (report["version"], report["verdict"], report["steps"], report["ranks"]) == (1, "exact", 12, 2)
    assert {"model", "optimizer", "sample order", "scheduler", "ema", "count"} <= set(report["compared"])
    assert [gap["what"] for gap in report["not_reached"]] == ["training_end"]
    warning, term, kill = report["stops"]
    assert [stop["signal"] for stop in report["stops"]] == ["SIGUSR2", "SIGTERM", "SIGKILL"]
    assert (warning["exit_code"], term["exit_code"]) == (75, 143)
    for stop in (warning, term):
        assert stop["resumed_at"] == stop["saved_step"] and stop["saved_step"] - stop["step"] in (0, 1)
    assert term["saved_step"] <= kill["resumed_at"] < kill["step"]
    assert report["notes"] == []
    assert 0 < report["signal_to_saved_s"] < report["lead_s"]
    assert files(sandbox.folder) == before


@pytest.mark.parametrize(
    ("flaws", "kind", "key", "culprit"),
    [
        ("no-scheduler slow-schedule", "untracked-scheduler", "scheduler['last_epoch']", "=scheduler)"),
        ("bundle", "untracked-scheduler", "self.schedule['last_epoch']", "(..., schedule=self.schedule)"),
        ("no-optimizer no-scaler", "untracked-optimizer", "scaler['_growth_tracker']", "optimizer=optimizer"),
        ("no-model no-ema", "untracked-model", "net['0.weight']", "(EMA) `ema`"),
        ("no-noise", "own-rng", "model['0.weight']", "generator `noise`"),
        ("own-count", "untracked-variable", "count", "`count`"),
        ("late-init", "changed-after-resume", "model['2.bias']", "model is tracked"),
    ],
)
@pytest.mark.soak_cases(keep_one_in=2)
def test_what_is_lost_with_track_named_is_named(cli, flaws, kind, key, culprit):
    report = cli.drill(*flaws.split(), code=1, options=ONE_STOP, env=NAMED)
    difference, cause = report["difference"], report["cause"]
    assert (report["verdict"], cause["kind"]) == ("resumes_badly", kind), cause
    assert difference["step"] == report["stops"][0]["resumed_at"] + 1
    assert key in difference["keys"]
    assert culprit in cause["text"] + cause["fix"]


def test_a_script_that_the_guard_refuses_is_reported_in_the_guards_words(cli):
    message = cli.drill("unwrapped", code=4)["message"]
    assert message.startswith("the guard refused the script: ") and "in guard.batches(batches)" in message


def test_it_goes_on_until_a_lost_replay_buffer_shows_in_the_weights(cli):
    report = cli.drill("replay", "ignores", code=1, steps=None, options=ONE_STOP)
    assert report["steps"] == 71 and report["stops"][0]["step"] > 50
    assert report["cause"]["fix"] == "Remove preempt.ignore(replay) from guard.resume()."


def test_a_run_in_which_no_weight_changes_is_not_called_exact(cli):
    command = cli.warm("subject.py", "replay", "ignores")
    output = cli.run("drill", "--steps", 12, *ONE_STOP, "--", *command, code=4, env={"COLUMNS": "200"})
    assert "no weight changed in 12 steps" in output and "Exact" not in output
    assert "Not reached  A change of the weights" in output and "`replay` is ignored" in output


def test_what_differs_only_after_the_last_step_is_found(cli):
    options = (*ONE_STOP, "--ignore", "count")
    report = cli.drill("short", "late-count", code=1, options=options, env=NAMED)
    assert (report["difference"]["key"], report["difference"]["expected"]) == ("log['count']", "8")


@pytest.mark.parametrize(
    ("flaw", "kind", "fix"),
    [
        ("unseeded", "unseeded", "torch.manual_seed"),
        ("python-random", "unseeded", "Call random.seed(seed) first"),
    ],
)
def test_a_script_that_is_not_repeatable_is_told_apart(cli, flaw, kind, fix):
    report = cli.drill(flaw, code=3, options=ONE_STOP)
    assert (report["verdict"], report["difference"]["step"]) == ("not_repeatable", 1)
    assert report["cause"]["kind"] == kind and fix in report["cause"]["fix"]


def test_a_clock_can_be_ignored_and_idle_risks_are_noted(cli):
    assert "--ignore \"log['time']\"" in cli.drill("clock", code=3, options=ONE_STOP)["cause"]["fix"]
    flaws = ("clock", "no-scheduler", "idle-schedule", "hands-off")
    report = cli.drill(*flaws, code=0, options=(*ONE_STOP, "--ignore", "log['time']"), env=NAMED)
    assert report["stops"][0]["signal"] == "request_stop()"
    for note in ("mode=hands_off", "`scheduler` is not tracked"):
        assert note in " ".join(report["notes"])


def test_variables_are_compared_but_timers_are_not(cli):
    report = cli.drill("nanogpt", "prefetch", code=0, options=ONE_STOP)
    assert {"batch", "total", "losses"} <= set(report["compared"]) and "loss" not in report["compared"]
    assert report["notes"] == [
        "These differ between runs with no stop, so they were not compared: watch.laps."
    ]
    report = cli.drill("nanogpt", code=1, options=ONE_STOP, env=NAMED)
    assert report["difference"]["keys"] == ["total", "losses"]


def test_a_folder_that_is_new_on_each_start_resumes_badly(cli):
    assert cli.drill("moving-dir", code=1, options=ONE_STOP)["cause"]["kind"] == "folder-changes"


def test_a_script_that_crashes_or_starts_over_resumes_badly(cli):
    output = cli.run("drill", "--steps", 6, "--", *cli.warm("subject.py", "crashes"), code=1)
    assert "Resumes badly: the command failed with exit code 1 when it was started again" in output
    assert "AssertionError: this script cannot resume" in output
    assert "\x1b" not in output and " \n" not in output.partition("last output")[0]
    assert "no checkpoint is there now" in cli.drill("cleans", code=1, options=ONE_STOP)["output"]
    assert "is gone, and it would train from zero" in cli.drill("wipes", code=1, options=ONE_STOP)["output"]


def test_two_trainings_in_a_wrapper_that_restarts_them(cli):
    wrapper = ["sh", "-c", 'until "$@"; do :; done', "sh"]
    report = cli.json("drill", "--steps", 12, "--", *wrapper, *cli.warm("subject.py", "two"))
    assert report["steps"] == 12 and len(report["stops"]) == 3
    assert len({stop["training"] for stop in report["stops"]}) == 2


def test_a_script_that_saves_by_itself(cli, sandbox):
    report = cli.drill("saves-itself", code=0, protected=True)
    assert report["compared"] == ["model", "optimizer", "scheduler", "step"] and len(report["stops"]) == 3
    assert files(sandbox.folder) == {}
    cause = cli.drill("saves-itself", "no-scheduler", code=1, options=ONE_STOP, protected=True)["cause"]
    assert cause["text"].startswith("The scheduler `scheduler` is not restored")


def test_the_lightning_example_is_exact(cli):
    script = ROOT / "slurm_examples/train_lightning.py"
    command = cli.warm(script, "--pause", 0, preload=PRELOAD)
    report = cli.json("drill", *ONE_STOP, "--", *command, env={"MASTER_ADDR": "127.0.0.1"})
    assert {"model", "optimizers", "sample order"} <= set(report["compared"])
    # An epoch has 32 steps.
    assert report["steps"] == 53 and report["stops"][0]["resumed_at"] > 32
    assert [gap["what"] for gap in report["not_reached"]] == ["training_end"] and report["notes"] == []


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("echo hello", "ended without entering a guard"),
        ("echo hello; exit 7", "failed with exit code 7"),
        ("trap '' TERM; echo hello; setsid sleep 600 & sleep 600", "no guard was entered in 5 s"),
    ],
)
def test_what_cannot_be_drilled_is_said_and_leaves_nothing(cli, sandbox, script, message):
    report = cli.json("drill", "--timeout", 5 if "sleep" in script else 90, "--", "sh", "-c", script, code=4)
    assert message in report["message"] and "hello" in report["output"]
    assert files(sandbox.folder) == {} and not sandbox.survivors()


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_drill_leaves_nothing(cli, sandbox, signum):
    drill = cli.start("drill", "--", "sh", "-c", f"touch ${FOLDER_VARIABLE}/up; sleep 600")
    wait_for(lambda: list(sandbox.folder.glob(".preempt-drill-*/undisturbed/up")), "the command")
    drill.signal(signum)
    assert drill.wait() == 128 + signum
    assert files(sandbox.folder) == {} and not sandbox.survivors()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "nothing to drill"),
        (["--", "train.py"], "Try: python train.py"),
        (["--steps", "2", "--", "true"], "3 or more"),
        (["--timeout", "nan", "--", "true"], "above 0"),
        (["--scratch", "missing", "--", "true"], "Set --scratch"),
    ],
)
def test_bad_input(cli, words, message):
    assert message in cli.run("drill", *words, code=2)


def test_a_drill_around_srun_leaves_the_real_job_alone(cli, slurm, sandbox):
    (sandbox.folder / "wrapper.sh").write_text(
        '[ "$(scontrol show hostnames)" ] || exit 1\nsrun -n 1 rm model.pt\nsrun -n1 "$@"\ncode=$?\n'
        "scontrol requeue $SLURM_JOB_ID; scancel $SLURM_JOB_ID\nexit $code\n"
    )
    (sandbox.folder / "model.pt").touch()
    drill = [sys.executable, "-m", "preempt", "drill", "--steps", 6, *ONE_STOP, "--", "sh", "wrapper.sh"]
    job = slurm.sbatch('#!/bin/sh\nexec "$@"\n', *drill, *cli.warm(HERE / "subject.py"))
    assert (job.wait(), job.restarts) == ("COMPLETED", 0), job.output
    assert "Exact: all 6 steps" in job.output
    assert (sandbox.folder / "model.pt").exists()
    assert [call for call in slurm.calls() if "show hostnames" not in call] == []
    assert not (sandbox.folder / "preempt-runs").exists()
