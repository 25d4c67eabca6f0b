"""What the doctor makes of a script's own traps, timeouts and chains, and of what it cannot follow.

`truth/` holds such verdicts against the real Slurm. Here no job runs, so more can be tried.
"""

import subprocess

import pytest

from preempt._doctor import site
from preempt.cli import main
from tests.doctor.conftest import script

REQUEUE = "scontrol requeue $SLURM_JOB_ID"
RECIPE = "srun preempt run -- python train.py"


@pytest.fixture
def cluster(monkeypatch):
    """Sets what `scontrol show config` says, for settings that no cluster here can have."""

    def configure(**settings):
        settings = {"PreemptType": "preempt/partition_prio", **settings}
        partitions = "PartitionName=gpu Default=YES GraceTime=60 PreemptMode=REQUEUE"
        monkeypatch.setattr(site, "ask", lambda *_: site.read(settings, partitions, "", None, None))

    configure()
    return configure


def codes(diagnosis):
    return {finding["code"]: finding for finding in diagnosis.report["findings"]}


@pytest.mark.parametrize(
    "body",
    [
        "srun ./site-launch python train.py",
        "srun nsys profile python train.py",
        "srun llamafactory-cli train run.yaml",
        "srun bash <<END\npython train.py\nEND",
        "srun preempt run -- env -i python train.py",
        "srun preempt run -- ssh n2 python train.py",
        "OUT=$(srun python train.py)",
        "make train",
        "export PREEMPT_MODE=hands_off\nsrun python train.py",
        "PREEMPT_MODE=$MODE srun python train.py",
    ],
)
def test_what_cannot_be_followed_is_not_called_safe(doctor, capsys, body):
    assert not doctor(script(body)).report["followed"]
    assert main(["doctor", "--strict", "job.sbatch"]) == 1
    assert "Cannot tell whether work would be lost" in capsys.readouterr().out


@pytest.mark.parametrize(
    "body",
    [
        "srun sh -c 'python train.py'",
        "srun bash -c 'python train.py | tee -a log'",
        "srun bash -c 'for seed in 1 2; do python train.py $seed; done'",
        "go() { python train.py; }\ngo",
        f"{RECIPE} first\npython train.py second",
        f"{RECIPE}\nsrun bash -c 'python stage2.py; sync'",
    ],
)
def test_a_shell_that_stays_above_any_training_is_an_error(doctor, cluster, tmp_path, body):
    (tmp_path / "stage2.py").write_text("with preempt.Guard() as guard: ...")
    diagnosis = doctor(script(body))
    assert "error signal-unreachable" in diagnosis.found
    assert diagnosis.outcomes["scancel"]["saves"] is False
    assert doctor(diagnosis.mended()).found == []


@pytest.mark.parametrize(
    "trap",
    [
        f"trap '{REQUEUE}; exit 1' USR1 TERM",
        f'trap "{REQUEUE}" SIGUSR1 15',
        f"trap '{REQUEUE}' USR1 EXIT",
        "trap '/usr/bin/scontrol -v requeue $SLURM_JOBID' USR1 TERM",
        f"function again {{\n  date\n  {REQUEUE}\n}}\ntrap again USR1\ntrap again TERM",
        "again() {\n  sbatch $0\n  exit\n}\ntrap again USR1 TERM",
    ],
)
def test_a_trap_that_undoes_scancel_is_named_and_mended(doctor, cluster, trap):
    diagnosis = doctor(script(f"{trap}\nsrun python train.py &\nwait", "B:USR1@300"))
    assert diagnosis.outcomes["scancel"]["comes_back"] is True
    assert "warning cancel-undone" in diagnosis.found
    mended = doctor(diagnosis.mended())
    assert [outcome["comes_back"] for outcome in mended.outcomes.values()] == [True, True, False]
    assert mended.found == []
    assert "B:USR1@300" in mended.text


def test_a_trap_in_a_sourced_file_counts(doctor, cluster, tmp_path):
    (tmp_path / "traps.sh").write_text(f"trap '{REQUEUE}' USR1 TERM\n")
    diagnosis = doctor(script("source traps.sh\nsrun python train.py &\nwait $!", "B:USR1@300"))
    assert diagnosis.found == ["warning cancel-undone"]


@pytest.mark.parametrize(
    ("body", "signal"),
    [
        ("timeout 3h srun python train.py\nif [ $? -eq 124 ]; then sbatch job.sbatch; fi", None),
        ("timeout 3h python train.py\n(( $? == 124 )) && sbatch ${BASH_SOURCE[0]}", None),
        ("trap 'sbatch job.sbatch; exit' USR1\npython train.py &\nwait", "B:USR1@60"),
        ("trap 'sbatch job.sbatch' USR1\nsrun python train.py &\nwait\nwait", "B:USR1@60"),
    ],
)
def test_edits_keep_a_scripts_own_resubmission(doctor, cluster, body, signal):
    diagnosis = doctor(script(body, signal, "-t 4:00:00 --open-mode=append --no-requeue"))
    assert "error chain-starts-over" in diagnosis.found
    mended = doctor(diagnosis.mended())
    at_the_limit = mended.outcomes["time_limit"]
    assert (at_the_limit["saves"], mended.found) == (True, [])
    assert "The script submits itself again. " in at_the_limit["text"]
    assert "The next job takes over." in at_the_limit["text"]


def test_an_exit_code_that_a_later_line_hides_loses_the_job(doctor, cluster):
    body = "srun timeout 3h python train.py\n{}if [ $? -eq 124 ]; then " + REQUEUE + "; fi"
    assert doctor(script(body.format(""), None)).outcomes["time_limit"]["comes_back"] is True
    hidden = doctor(script(body.format("echo ended\n"), None))
    assert hidden.found == ["error job-lost", "warning exit-code-hidden"]


@pytest.mark.parametrize(
    ("body", "after_success"),
    [
        (f"{RECIPE}\necho ended", 0),
        (f"{RECIPE}\necho ended $?\nexit 0", 0),
        (f"{RECIPE} | tee -a log\necho ended", 0),
        (f"{RECIPE} &\nwait\necho ended", 0),
        (f"{RECIPE}\necho ended\ncp missing elsewhere", 1),
    ],
)
def test_the_edit_for_a_hidden_exit_code_lets_the_later_lines_run(doctor, body, after_success):
    diagnosis = doctor(script(body))
    assert "exit-code-hidden" in codes(diagnosis)

    def run(code):
        text = f"srun() {{ return {code}; }}\n{diagnosis.mended()}"
        done = subprocess.run(["bash", "-c", text], capture_output=True, text=True, timeout=60)
        return done.returncode, "ended" in done.stdout

    assert [run(0), run(7)] == [(after_success, True), (after_success or 7, True)]


@pytest.mark.parametrize(
    ("options", "line"),
    [
        ("-N1", "srun --nodes=1 --ntasks=1 env -u SLURM_NTASKS preempt run -- python train.py"),
        (
            "-n1 -c8",
            "srun --nodes=1 --ntasks=1 --cpus-per-task=$SLURM_CPUS_ON_NODE preempt run -- python train.py",
        ),
        ("-N2 --ntasks-per-node=4", "exec preempt run -- python train.py"),
    ],
)
def test_a_line_with_no_srun_still_starts_one_process(doctor, options, line):
    assert (
        doctor(script("python train.py", more=f"{options} --open-mode=append"))
        .mended()
        .endswith(f"\n{line}\n")
    )


def test_advice_for_a_sound_script_leads_to_the_recipe(doctor):
    diagnosis = doctor(script(), "--strict")
    assert (diagnosis.code, diagnosis.mended()) == (0, script(RECIPE))
    assert doctor(script(RECIPE)).report["findings"] == []


@pytest.mark.parametrize(
    ("settings", "saves"),
    [
        ({"ProctrackType": "proctrack/cgroup"}, False),
        ({"ProctrackType": "proctrack/cgroup", "SignalChildrenProcesses": "yes"}, True),
        ({"ProctrackType": "proctrack/linuxproc"}, True),
    ],
)
def test_the_tracker_decides_whether_a_signal_passes_a_shell(doctor, cluster, settings, saves):
    cluster(**settings)
    diagnosis = doctor(script("srun bash -c 'trap date USR2 TERM; python train.py'"))
    assert diagnosis.outcomes["scancel"]["saves"] is saves


def test_the_mode_is_read_from_the_training_script(doctor, cluster, tmp_path):
    text = script(RECIPE, signal=None)
    assert doctor(text).found == ["warning no-signal"]
    assert doctor(text, "--mode", "lightning").found == ["error no-signal"]
    (tmp_path / "train.py").write_text("Trainer(callbacks=[PreemptCallback(mode='lightning')])")
    assert doctor(text).found == ["error no-signal"]
    assert "error no-handler" in doctor(script("srun preempt run -- torchrun train.py")).found


def test_an_expedited_requeue_is_valid_where_the_site_has_it(doctor, cluster):
    text = script(RECIPE, more="--requeue=expedite --open-mode=append")
    assert doctor(text).found == ["error bad-directive"]
    cluster(JobRequeue="0", SlurmctldParameters="enable_expedited_requeue")
    assert doctor(text).found == ["warning requeue-expedite"]
    assert doctor(text).mended() == text
