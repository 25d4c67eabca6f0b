"""What the doctor follows, what it only names, and which edits it offers.

`truth/` holds such verdicts against the real Slurm. Here no job runs, so more can be tried.
"""

import subprocess
from pathlib import Path

import pytest

from preempt._tools.cli import main
from preempt._tools.doctor import cluster as doctor_cluster
from preempt._tools.doctor.files import ScriptFiles
from preempt._tools.doctor.reader import ScriptReader
from preempt._tools.doctor.source import ScriptText
from preempt._tools.doctor.training_code import PythonFiles
from preempt._tools.doctor.variables import ShellScope
from tests.tools.doctor.conftest import GUARDED, RECIPE, script

REQUEUE = "scontrol requeue $SLURM_JOB_ID"


@pytest.fixture
def cluster(monkeypatch):
    """Sets what `scontrol show config` says, for settings that no cluster here can have."""

    def configure(**settings):
        settings = {"PreemptType": "preempt/partition_prio", **settings}
        partitions = "PartitionName=gpu Default=YES GraceTime=60 PreemptMode=REQUEUE"
        monkeypatch.setattr(
            doctor_cluster, "ask", lambda *_: doctor_cluster.parse(settings, partitions, "", None, None)
        )

    configure()
    return configure


def codes(diagnosis):
    return {finding["code"]: finding for finding in diagnosis.report["findings"]}


NOT_FOLLOWED = [
    # The script's own way to stop, or to come back.
    f"trap '{REQUEUE}; exit 1' USR1 TERM",
    "trap cleanup EXIT",
    f"again() {{ {REQUEUE}; }}",
    f"srun python train.py || /usr/bin/{REQUEUE}",
    "NEXT=$(sbatch --parsable $0)",
    "timeout 3h srun python train.py",
    "srun preempt run -- timeout 3h python train.py",
    "srun preempt run -- bash -c 'python train.py; sbatch job.sbatch'",
    "srun --time=10 preempt run -- python train.py",
    f"until {RECIPE}; do sleep 1; done",
    "source traps.sh",
    "source venv/bin/activate",
    # Syntax errors, and what the grammar reads in another way than bash.
    "if true; then",
    "echo 'open",
    "fi",
    "if true; then fi",
    "echo a ;; echo b",
    "echo a\n\\sbatch job.sbatch",
    "cat <<END\n`sbatch job.sbatch`\nEND",
    # Commands that are not in plain sight.
    "source missing.sh",
    "source trains.sh",
    f"go() {{ {RECIPE}; }}",
    'srun() { command srun --time=5 "$@"; }',
    f"( {RECIPE} )",
    f"OUT=$({RECIPE})",
    f"eval {RECIPE}",
    "$COMMAND",
    "srun $SRUN_ARGS preempt run -- python train.py",
    "C=true; for i in 1 2; do $C; C=sbatch; done",
    "C=true; read C; $C",
    "export $(cat .env)",
    "ARGS=(--lr 1 preempt.requeue=false)",
    "srun preempt run --retries 3 -- python train.py",
    "set -a",
    "srun preempt run -- bash <<END\npython train.py\nEND",
    "srun preempt run -- python -c 'import train'",
    "echo 'python other.py' >go.sh; srun preempt run -- bash go.sh",
    "find . -name '*.yaml' -exec python train.py {} +",
    # Programs that we do not know, or that cut the training off from its supervisor.
    "make train",
    "wandb agent sweep",
    "srun ./site-launch python train.py",
    "srun llamafactory-cli train run.yaml",
    "srun preempt run -- env -i python train.py",
    "srun preempt run --auto -- ssh n2 trl sft",
    "srun preempt run -- docker run image python train.py",
    f"bash -c '{RECIPE}'",
    "srun -n1 python train.py : -n2 python train.py",
]


@pytest.mark.parametrize("line", NOT_FOLLOWED)
def test_what_is_not_followed_is_named_and_gets_no_edit(doctor, tmp_path, line):
    (tmp_path / "venv/bin").mkdir(parents=True)
    for name in ("traps.sh", "venv/bin/activate"):
        (tmp_path / name).write_text(f"trap '{REQUEUE}' USR1 TERM\n")
    for name in ("trains.sh", "go.sh"):
        (tmp_path / name).write_text("python train.py\n")
    text = script(f"{line}\nsrun python train.py", "B:USR1@120")
    diagnosis = doctor(text, "--strict")
    assert (diagnosis.code, diagnosis.report["followed"], diagnosis.mended()) == (1, False, text)
    named = {finding["line"] for finding in diagnosis.findings if finding["code"] == "not-followed"}
    assert named
    assert named <= set(range(4, 5 + line.count("\n")))
    assert {(one["saves"], one["comes_back"]) for one in diagnosis.outcomes.values()} == {(None, None)}


@pytest.mark.parametrize(
    "text",
    [
        script(f"trap '{REQUEUE}' USR1\n{RECIPE} &\nwait", "B:USR1@120"),
        script(f"export PREEMPT_MODE=hands_off\n{RECIPE}"),
        script(f"PREEMPT_MODE=$MODE {RECIPE}"),
        script(f"[ -e x ] && export PREEMPT_REQUEUE=0\n{RECIPE}"),
        script(f"sleep 9 &\n{RECIPE} &\nwait -n"),
        script(RECIPE).replace("/bin/bash", "/bin/tcsh"),
    ],
)
def test_a_doubt_is_not_called_safe(doctor, capsys, text):
    assert not doctor(text).report["followed"]
    assert main(["doctor", "job.sbatch"]) == 0
    assert "Cannot tell whether work would be lost" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("code", "has_guard"),
    [
        ("import torch\n", False),
        ("import preempt  # with preempt.Guard():\n", False),
        ("from locks import Guard\nGuard()\n", False),
        (GUARDED + "def broken(:\n", False),
        ("from preempt import Guard as G\nG()\n", True),
        ("from preempt.integrations import lightning\nlightning.PreemptCallback()\n", True),
        ("import preempt\nclass Mine(preempt.Guard): ...\n", True),
        ("from loops.fit import main\nmain()\n", True),
    ],
)
def test_a_python_file_with_no_guard_gets_a_finding(doctor, tmp_path, code, has_guard):
    (tmp_path / "loops").mkdir()
    (tmp_path / "loops/fit.py").write_text("from . import inner\n")
    (tmp_path / "loops/inner.py").write_text(GUARDED)
    (tmp_path / "train.py").write_text(code)
    diagnosis = doctor(script(RECIPE))
    assert diagnosis.found == ([] if has_guard else ["warning no-guard"])
    assert diagnosis.outcomes["scancel"]["saves"] is (True if has_guard else None)
    assert doctor(script("srun preempt run --auto -- python train.py")).found == []


@pytest.mark.parametrize(
    "body",
    [
        f"{RECIPE}\necho ended",
        f"{RECIPE}\necho ended $?\nexit 0",
        f"{RECIPE} | tee -a log",
        f"{RECIPE} &\nwait",
        f"{RECIPE} || echo failed",
        f"set -e\n{RECIPE} && echo ok\necho ended",
        f"set -e\nset +e\n{RECIPE}\necho ended",
        f"if {RECIPE}; then echo ok; fi",
        f"{RECIPE} && echo ok",
        f"{RECIPE} || exit\necho ended",
        f"{RECIPE} || {{ echo failed; exit 1; }}\necho ended",
        f"set -eu\nfor seed in 1 2; do {RECIPE}; done\necho ended",
        f"set -eo pipefail\n{RECIPE} | tee -a log\necho ended",
        f"{RECIPE} | tee -a log\nexit ${{PIPESTATUS[0]}}",
        f"{RECIPE}\ncode=$?\necho ended\nexit $code",
        f"{RECIPE} &\nwait $!",
        f"if true; then {RECIPE}; else echo no; fi # The end.",
    ],
)
def test_a_hidden_exit_code_is_reported_exactly_where_bash_hides_it(doctor, body):
    diagnosis = doctor(script(body))
    done = subprocess.run(["bash", "-c", f"srun() {{ return 7; }}\n{body}"], capture_output=True, timeout=60)
    assert ("exit-code-hidden" in codes(diagnosis)) == (done.returncode == 0)


def test_a_hidden_exit_code_is_a_warning_where_the_job_does_not_requeue_itself(doctor):
    text = script("#SBATCH --array=1-9%1\nsrun preempt run --chain -- python train.py\necho ended")
    assert doctor(text).found == ["warning exit-code-hidden"]


@pytest.mark.parametrize(
    ("options", "imports", "body", "mended"),
    [
        ("-N1", "torch", "python train.py", RECIPE),
        ("-N1", "torch", "A=1 python train.py\ndate", f"A=1 {RECIPE}\ndate"),
        (
            "-N1",
            "torch",
            "env/bin/python train.py",
            "srun env/bin/python -m preempt run -- env/bin/python train.py",
        ),
        (
            "-c8",
            "torch",
            "python train.py",
            RECIPE.replace("srun", "srun --cpus-per-task=$SLURM_CPUS_PER_TASK"),
        ),
        ("-N2", "torch", "python train.py", "exec preempt run -- python train.py"),
        ("-N1", "lightning", "python train.py", "exec preempt run -- python train.py"),
        ("-N1", "lightning", "python train.py\ndate", "python train.py\ndate"),
        ("-N1", "torch", "time python train.py", f"time {RECIPE}"),
        ("-N1", "torch", "uv run train.py", "uv run train.py"),
        ("-N2", "torch", "python train.py | cat", "python train.py | cat"),
        (
            "-N1",
            "torch",
            "python train.py &\npython train.py &\nwait",
            "python train.py &\npython train.py &\nwait",
        ),
    ],
)
def test_the_edit_for_a_line_with_no_srun_starts_the_same_processes(
    doctor, tmp_path, options, imports, body, mended
):
    (tmp_path / "train.py").write_text(f"import {imports}\n{GUARDED}")
    diagnosis = doctor(script(body, more=f"{options} --requeue --open-mode=append"))
    assert diagnosis.mended().endswith(f"append\n{mended}\n")
    assert ("B:USR2" in diagnosis.mended()) == mended.startswith("exec")
    assert "Lightning" not in str(diagnosis.report)


def test_a_signal_that_the_users_own_code_may_wait_for_stays(doctor, tmp_path):
    (tmp_path / "train.py").write_text("import lightning\n")
    text = script(signal="USR1@90")
    assert doctor(text).found == ["warning no-guard", "warning wrong-signal"]
    assert doctor(text).mended() == text


def test_an_unguarded_file_beside_the_training_gets_only_a_warning(doctor, tmp_path):
    (tmp_path / "make_splits.py").write_text("import json\n")
    text = script(f"python make_splits.py\n{RECIPE}")
    assert (doctor(text).found, doctor(text).mended()) == (["warning no-guard"], text)


def test_no_warning_is_added_that_would_kill_another_line(doctor):
    text = script(f"{RECIPE}\nC='srun torchrun'\n$C train.py", signal=None)
    assert "warning no-signal" in doctor(text).found
    assert doctor(text).mended() == text


@pytest.mark.parametrize(
    "body",
    [
        "{\n" * 3000 + RECIPE + "\n}" * 3000,
        " && ".join([RECIPE] * 1100),
        "echo " + "$(echo " * 2000 + ")" * 2000 + f"\n{RECIPE}",
    ],
    ids=["braces", "list", "substitutions"],
)
def test_deep_nesting_is_followed(doctor, body):
    assert doctor(script(body)).found == []


def test_words_are_those_that_bash_makes():
    setup = "A='x  y'; B=b; E=; C=$B/$B-c.$B; export D=\"$A\"z\n"
    line = r"""printf '%s\n' $A "$A" a$A"$B"'$B' $B/$B-c.log ${B}x $E "$E" "a\"\$B\q" a\ b $C " $D" x\
y"""
    bash = subprocess.run(["bash", "-c", setup + line], capture_output=True, text=True, timeout=60)
    files = ScriptFiles(Path(), Path())
    reader = ScriptReader(
        ScriptText(setup + line), PythonFiles(files), ShellScope(files.count_text, {}, set())
    ).read()
    assert reader.commands[-1].words[2:] == bash.stdout.splitlines()


def test_advice_for_a_sound_script_leads_to_the_recipe(doctor):
    diagnosis = doctor(script(), "--strict")
    assert (diagnosis.code, diagnosis.mended()) == (0, script(RECIPE))
    assert doctor(script(RECIPE)).report["findings"] == []


def test_the_mode_is_read_from_the_training_script(doctor, cluster, tmp_path):
    text = script(RECIPE, signal=None)
    assert doctor(text).found == ["warning no-signal"]
    assert doctor(text, "--mode", "lightning").found == ["error no-signal", "warning signal-unverified"]
    (tmp_path / "train.py").write_text(GUARDED.replace("Guard()", "Guard(mode='lightning')"))
    assert doctor(text).found == ["error no-signal", "warning signal-unverified"]
    assert "error no-handler" in doctor(script("srun preempt run -- torchrun train.py")).found


def test_an_expedited_requeue_is_valid_where_the_site_has_it(doctor, cluster):
    text = script(RECIPE, more="--requeue=expedite --open-mode=append")
    assert doctor(text).found == ["error bad-directive"]
    cluster(JobRequeue="0", SlurmctldParameters="enable_expedited_requeue")
    assert doctor(text).found == ["warning requeue-expedite"]
    assert doctor(text).mended() == text
