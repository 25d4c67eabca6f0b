"""The group, its checks and its folders, with no cluster."""

import dataclasses
import importlib
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from preempt import Config
from preempt.integrations import _hydra
from tests.support import internals
from tests.support.docs import blocks, python_blocks
from tests.support.internals import restart_env
from tests.support.processes import ROOT, clean_env

RUN_DIR = "+run_dir=${preempt:run_dir}"


def python(code, folder, **env):
    done = subprocess.run(
        [sys.executable, "-c", code],
        cwd=folder,
        env=clean_env(**env),
        capture_output=True,
        text=True,
        timeout=90,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_group_mirrors_config_and_loads_next_to_nothing(tmp_path):
    # Laid out as in the wheel, beside the other distributions' part of the namespace.
    for package in ("preempt", "hydra_plugins"):
        shutil.copytree(ROOT / package, tmp_path / "site" / package)
    code = """
import hydra, json, sys
with hydra.initialize(version_base="1.3"):
    group = dict(hydra.compose(overrides=["+preempt=default"]).preempt)
    launcher = hydra.compose(overrides=["hydra/launcher=submitit_slurm"], return_hydra_config=True).hydra
origin = sys.modules["hydra_plugins.preempt_plugin"].__file__
print(json.dumps([group, list(sys.modules), origin, list(launcher.callbacks)]))
"""
    group, modules, origin, callbacks = python(code, tmp_path, PYTHONPATH=tmp_path / "site")
    on_by_default = {"save_every_s": "default", "save_overhead": "default"}
    assert group == {field.name: None for field in dataclasses.fields(Config)} | on_by_default
    assert origin.startswith(str(tmp_path))
    assert not {"torch", "submitit", "lightning", "preempt.integrations"} & set(modules)
    assert callbacks == []


def test_a_structured_config_may_be_made_an_object(tmp_path):
    code = """
import dataclasses, json, typing, hydra, omegaconf, preempt
@dataclasses.dataclass
class Own:
    defaults: list = dataclasses.field(default_factory=lambda: ["_self_", {"preempt": "default"}])
    preempt: typing.Any = omegaconf.MISSING
hydra.core.config_store.ConfigStore.instance().store("own", Own)
with hydra.initialize(version_base="1.3"):
    own = omegaconf.OmegaConf.to_object(hydra.compose("own", ["preempt.keep=5"]))
print(json.dumps(vars(preempt.Config(own.preempt))))
"""
    assert {"keep": 5, "lead_s": 7, "save_every_s": 1800}.items() <= python(
        code, tmp_path, PREEMPT_LEAD_S=7
    ).items()


def test_unset_fields_leave_room_for_the_environment(app):
    env = {"PREEMPT_KEEP": 5, "PREEMPT_LEAD_S": 7, "PREEMPT_SAVE_EVERY_S": 9}
    (report,) = app.run("preempt.lead_s=8", "preempt.signal=10", "preempt.save_every_s=null", env=env)
    expected = {"keep": 5, "lead_s": 8, "signal": "USR1", "save_every_s": None}
    assert expected.items() <= report["options"].items()


def test_the_group_may_live_under_another_key(app):
    (report,) = app.run("~preempt", "+preempt@trainer.stops=default", "trainer.stops.keep=4")
    assert report["options"]["keep"] == 4


@pytest.mark.parametrize(
    ("overrides", "text"),
    [
        ("preempt.sginal=USR1", "sginal"),
        ("+preempt.sginal=USR1", "Did you mean signal?"),
        ("preempt.signal=KILL", "cannot be caught"),
        ("preempt.signal=USR1,USR2", "sweeps over the signal"),
        ("y=1,2 preempt.signal=USR${y}", "the signals USR1 and USR2"),
        ("+sweep=signals", "sweeps over the signal"),
        ("preempt.keep=1,0", "keep=0 is not valid"),
    ],
)
def test_bad_options_fail_before_anything_is_submitted(app, sandbox, overrides, text):
    process = app.start("-m", "hydra/launcher=submitit_local", *overrides.split())
    assert process.wait() == 1
    assert text in process.output
    assert not list(sandbox.folder.rglob("*.pkl"))


def test_a_bad_option_stops_a_plain_app(app):
    process = app.start("preempt.mode=manged")
    assert process.wait() == 1
    assert process.output == "preempt: mode='manged' is not valid. Did you mean managed?\n"


@pytest.mark.parametrize(
    ("overrides", "folders"),
    [
        ("preempt.dir=runs x=1", ["runs"]),
        ("preempt.dir=runs x=1,2 hydra.job.chdir=true", ["runs/x=1", "runs/x=2"]),
        ("preempt.dir=runs/${x} x=1,2 y=3,4", ["runs/1/y=3", "runs/1/y=4", "runs/2/y=3", "runs/2/y=4"]),
        ("+output_dir=runs preempt.dir=${output_dir} x=1,2", ["runs/x=1", "runs/x=2"]),
        ("+paths.out=runs/${x} preempt.dir=${paths.out} x=1,2", ["runs/1", "runs/2"]),
        ("preempt.dir=a,b", ["a", "b"]),
        ("preempt.dir=runs/${hydra:job.num} x=1,2", ["runs/0", "runs/1"]),
        ("preempt.dir=runs preempt.name=fit x=1,1", ["runs/0-x=1/fit", "runs/1-x=1/fit"]),
    ],
)
def test_each_job_of_a_sweep_has_its_own_folder(app, sandbox, overrides, folders):
    reports = app.run("-m", "guarded=true", RUN_DIR, *overrides.split())
    assert [report["guard"] for report in reports] == [str(sandbox.folder / folder) for folder in folders]
    assert all(report["run_dir"] == report["guard"] for report in reports)


@pytest.mark.parametrize("launcher", ["basic", "submitit_local"])
@pytest.mark.soak_cases("submitit_local")
def test_jobs_of_a_sweep_never_share_a_run_in_a_dir_from_code(app, launcher):
    sweep = app.start("-m", f"hydra/launcher={launcher}", "guarded=true", "x=1,2", "+in_code.dir=runs")
    if launcher == "basic":  # These jobs are one script's trainings, so the second gets a subfolder.
        assert sweep.wait() == 0, sweep.output
        assert [report["seen"] for report in app.reports()] == [[[1, 0]] * 4, [[2, 0]] * 4]
        return
    assert sweep.wait() == 1
    assert "of this sweep" in sweep.output or "in use by a live run" in sweep.output, sweep.output
    assert len(app.reports()) <= 1


def test_a_name_from_code_is_kept_apart_in_one_job(app, sandbox):
    env = restart_env(sandbox.folder / "job")
    reports = app.run("-m", "guarded=true", "x=1,2", "+in_code.name=fit", env=env)
    assert [report["seen"] for report in reports] == [[[1, 0]] * 4, [[2, 0]] * 4]


def test_the_stop_message_of_a_sweeps_job_says_what_resumes_it(app):
    sweep = app.start("-m", "guarded=true", "preempt.signal=USR1", "warn_at=null,2")
    assert sweep.wait() == 75
    (folder,) = re.findall(r"run this job of the sweep alone, with dir='(.+)'", sweep.output)
    app.reports()
    (report,) = app.run("guarded=true", "x=1", f"preempt.dir='{folder}'")
    assert report["seen"] == [[0, 0], [0, 0], [1, 0], [1, 0]]


def test_swept_text_stays_one_folder_name(app, sandbox):
    reports = app.run("-m", "guarded=true", "preempt.dir=runs", "x='../a b','../a/b'")
    assert len({report["guard"] for report in reports}) == 2
    assert {Path(report["guard"]).parent for report in reports} == {sandbox.folder / "runs"}


def test_run_dir_is_the_guards_folder_without_slurm(app):
    reports = app.run("-m", "guarded=true", "x=1,2", "hydra.sweep.subdir=${preempt:run_dir}")
    assert len({report["guard"] for report in reports}) == 2
    assert all(report["output"] == report["guard"] for report in reports)


@pytest.mark.soak
def test_the_local_launcher_resumes_each_job(app):
    options = ["preempt.signal=USR1", "preempt.dir=runs", "hydra.sweep.dir=${preempt:run_dir}"]
    reports = app.run("-m", "hydra/launcher=submitit_local", "guarded=true", "warn_at=2,null", *options)
    assert [report["seen"] for report in reports] == [[[0, 0], [0, 0], [0, 1], [0, 1]], [[0, 0]] * 4]
    assert [report["output"] for report in reports] == [str(app.sandbox.folder / "runs" / n) for n in "01"]


def test_an_app_without_the_group_is_left_alone(app):
    (report,) = app.run("-m", "hydra/launcher=submitit_local", "~preempt")
    assert report["main"] == "submitit.core._submit"


def test_the_manual(sandbox):
    (sandbox.folder / "config.yaml").write_text("".join(blocks("docs/hydra.md", "yaml")))
    (sandbox.folder / "train.py").write_text(python_blocks("docs/hydra.md")[0])
    process = sandbox.python(sandbox.folder / "train.py", preload=("hydra",))
    assert process.wait() == 0, process.output
    (log,) = sandbox.folder.rglob("train.log")
    assert f"run folder: {log.parent}\n" in process.output
    assert "signals: SIGUSR1 preempt" in log.read_text()


def test_the_run_id_is_known_before_the_guard_and_stays(sandbox):
    (sandbox.folder / "config.yaml").write_text("defaults: [_self_, preempt: default]\nid: ${preempt:run_id}")
    script = sandbox.folder / "train.py"
    script.write_text(
        "import hydra, preempt\n"
        "def main(config):\n"
        "    early = config.id\n"
        "    with preempt.Guard(config.preempt) as guard:\n"
        "        guard.resume(state={})\n"
        "        print('ids', early, guard.run_id)\n"
        "hydra.main('.', 'config', version_base=None)(main)()\n"
    )
    ids = []
    for folder in ("one", "one", "two"):
        process = sandbox.python(script, f"preempt.dir={folder}", preload=("hydra",))
        assert process.wait() == 0, process.output
        ids += re.search(r"ids (\w+) (\w+)", process.output).groups()
    assert ids == [ids[0]] * 4 + [ids[4]] * 2 and ids[0] != ids[4]


@pytest.mark.parametrize("module", ["hydra_plugins.preempt_plugin._schema", "preempt._hydra_schema"])
def test_a_config_in_a_checkpoint_of_an_earlier_release_finds_its_type(module):
    """Lightning pickles a config that is among the hyperparameters. Releases 0.1 and 0.2 named these."""
    assert importlib.import_module(module).Options is _hydra.Options


def test_an_app_that_does_not_use_the_group_hears_nothing_of_it(sandbox):
    script = Path(__file__).with_name("other_app.py")
    process = sandbox.start(sys.executable, "-W", "always::UserWarning", script)
    assert (process.wait(), process.output) == (0, "the plug-in is loaded\n")


@pytest.mark.parametrize(("storage", "is_seeded"), [(None, True), ("sqlite:///study.db", False)])
def test_a_sampler_gets_the_jobs_seed_if_its_study_begins_again(monkeypatch, storage, is_seeded):
    seeds = []
    for job, restarts in (("one", 0), ("one", 1), ("another", 0)):
        internals.pretend_restart(monkeypatch, job, restarts)
        config = OmegaConf.create({"hydra": {"sweeper": {"storage": storage, "sampler": {"seed": None}}}})
        OmegaConf.set_readonly(config, True)
        _hydra._seed_sampler(config)
        seeds.append(config.hydra.sweeper.sampler.seed)
    assert (seeds[0] == seeds[1] != seeds[2]) if is_seeded else seeds == [None] * 3
