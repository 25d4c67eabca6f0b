"""Scripts as people write them, with no Slurm to ask."""

import json
import re
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from preempt._run.record import Record
from preempt._tools.cli import main
from tests.support.docs import blocks
from tests.support.processes import ROOT
from tests.tools.doctor.conftest import GUARDED, RECIPE, script

UNREACHABLE = ["error signal-unreachable"]
UNVERIFIED = ["warning signal-unverified"]
TRUNCATED = ["error logs-truncated"]

SETUP = """\
set -euo pipefail
module purge && module load cuda/12.4
source ~/.bashrc
source "$(conda info --base)/etc/profile.d/conda.sh"
eval "$(conda shell.bash hook)"
conda activate "${ENV_NAME:-torch}"
. .venv/bin/activate
cd "$SLURM_SUBMIT_DIR" || exit 1
export MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))} OMP_NUM_THREADS=8
log() { echo "$(date) $*"; }
log "größe: $(python -c 'import torch; print(torch.__version__)')"
env | grep SLURM | sort
nvidia-smi -L | grep GPU | wc -l # The next line is a command of its own.
python -m pip list | grep torch > versions.txt
cat <<END
  Started at $(date) on `hostname`.
END
if [[ ! -d $DATA ]]; then mkdir -p "$DATA"; fi
"""

SOUND = [
    script(),
    script(SETUP + RECIPE),
    script("srun -N 2 --ntasks-per-node 4 -ul --kill-on-bad-exit /opt/env/bin/python3.11 -u -m train"),
    script("srun --cpu-bind none --some-plugin-flag \\\n  python \\\n  train.py # > not.log"),
    script("ARGS='-l -u'\nsrun $ARGS uv run --frozen ./train.py 2>&1 | tee -a train.log"),
    script("srun preempt run -- torchrun --nproc-per-node 8 train.py"),
    script("srun python -m preempt run --retry 3 -- bash -c 'source .venv/bin/activate; python train.py'"),
    script("srun preempt run -- apptainer exec --nv image.sif python train.py"),
    script("srun preempt run -- conda run -n torch python train.py"),
    script("srun preempt run --auto -- trl sft --config sft.yaml"),
    script("exec preempt run -- srun torchrun train.py"),
    script("exec preempt run -- srun torchrun train.py", "B:USR2@120"),
    script("exec preempt run -- torchrun train.py", "b:sigusr2@120"),
    script("exec srun python train.py", "B:12@120"),
    script('RUN="preempt run -- \\\n torchrun"\nARGS=(\n --lr 1 # it\'s\n)\nsrun $RUN train.py "${ARGS[@]}"'),
    script("python prep.py\nsrun hostname\ntime srun python train.py"),
    script(f"cat >notes <<'END'\n#SBATCH --no-requeue\ntorchrun it's\nEND\nif true; then {RECIPE}; fi"),
    script("##SBATCH --no-requeue\n# SBATCH --time=1\n\nsrun python train.py >log-$(date +%s) 2>/dev/null"),
    script(f"trap : TERM\n{RECIPE} && echo ok >done.txt"),
    script("export PREEMPT_SIGNAL=USR1\nsrun python train.py", "USR1@120"),
    script("PREEMPT_SIGNAL=SIGUSR1 srun python train.py", "USR1@120"),
    script("#SBATCH --export=ALL,PREEMPT_SIGNAL=USR1\nsrun python train.py", "USR1@120"),
    script(
        "export PREEMPT_SIGNAL=HUP\nsrun python train.py +preempt.signal=usr1 preempt.keep=null", "USR1@120"
    ),
    script("srun preempt run --signal USR1 -- torchrun train.py", "USR1@120"),
    script("srun python train.py\nsrun python eval.py >results.txt"),
    script("{ date; } >started\nif true; then\nsrun python train.py\nfi >>train.log"),
    script("#SBATCH --array=0-3\nPREEMPT_DIR=runs/$SLURM_ARRAY_TASK_ID srun python train.py"),
    script("for s in 1 2; do srun python train.py $s & done\nwait"),
    script(f"{RECIPE} &\npid=$!\nwait $pid"),
    script(more="-t 240 -o /dev/null"),
    script(more="--no-requeue --req --open-mode 'append' -J \"a # b\" # --no-requeue"),
    script(signal="USR2@15", more="-t1 --open-mode=append"),
]

FAULTY = [
    (script(signal=None), ["warning no-signal"]),
    ("srun python train.py", ["error logs-truncated", "error shebang", "warning no-signal"]),
    (script(signal="USR2@0"), ["warning no-signal"]),
    (script("srun apptainer exec a.sif python train.py", None), ["error no-signal", "warning container"]),
    (script("srun torchrun train.py", None), ["warning no-signal", "warning signal-unreachable"]),
    (script(signal="USR1@120"), ["warning wrong-signal"]),
    (script("PREEMPT_SIGNAL=USR1\nsrun python train.py", "USR1@120"), ["warning wrong-signal"]),
    (script(signal="TERM@120"), ["error wrong-signal"]),
    (script(signal="B:USR2@120"), UNREACHABLE),
    (script("preempt run -- python train.py", "B:USR2@120"), UNREACHABLE),
    (script("exec torchrun train.py", "B:USR2@120"), UNREACHABLE),
    (script("python train.py"), UNREACHABLE),
    (script("srun python prepare.py\npython train.py"), UNREACHABLE),
    (script(f"{RECIPE} first\npython train.py second"), UNREACHABLE),
    (script("exec preempt run -- python train.py"), ["warning signal-unreachable"]),
    (script("srun -N2 \\\n  torchrun --nnodes 2 train.py"), UNREACHABLE),
    (script("srun python -m torch.distributed.run train.py"), UNREACHABLE),
    (script("srun uv run --python python3.11 torchrun train.py"), UNREACHABLE),
    (script('export L="accelerate launch --rank \\$SLURM_PROCID"\nsrun bash -c "$L train.py"'), UNVERIFIED),
    (script("srun bash -c 'python train.py; echo done'"), UNVERIFIED),
    (script("srun conda run -n env python train.py"), UNVERIFIED),
    (script("{\nsrun python train.py\n} >log.txt 2>&1"), TRUNCATED),
    (script("for s in 1 2; do srun python train.py $s; done >log.txt"), TRUNCATED),
    (script(signal="USR2@600", more="-t 5:00 --open-mode=append"), ["error lead-too-long"]),
    (script(signal="USR2@600", more="-t 1-0 --time-min=10 --open-mode=append"), ["error lead-too-long"]),
    (script(signal="USR2@100", more="-t 2 --open-mode=append"), ["warning lead-too-long"]),
    (script(more="--open-mode=append --no-requeue -t 60"), ["error requeue-off"]),
    (script(more="--requeue"), TRUNCATED),
    (script(more="--open-mode truncate"), TRUNCATED),
    (script("srun -o rank-%t.log python train.py", more="-o /dev/null"), TRUNCATED),
    (script("echo größe; srun python train.py &> train.log"), TRUNCATED),
    (script("srun python train.py 2>&1 | tee train.log"), TRUNCATED),
    (script("exec >all.log\nsrun python train.py"), TRUNCATED),
    (script("exec > >(tee all.log) 2>&1\nsrun python train.py"), TRUNCATED),
]


@pytest.mark.parametrize("text", SOUND)
def test_a_sound_script_raises_no_alarm(doctor, text):
    diagnosis = doctor(text, "--strict")
    assert (diagnosis.found, diagnosis.code) == ([], 0)
    assert [outcome["saves"] for outcome in diagnosis.outcomes.values()] == [True] * 3


@pytest.mark.parametrize(("text", "expected"), FAULTY)
def test_a_fault_is_found_and_the_lines_given_mend_it(doctor, text, expected):
    diagnosis = doctor(text)
    assert diagnosis.found == expected
    assert diagnosis.code == any(found.startswith("error") for found in expected)
    assert doctor(diagnosis.mended()).found == []


def test_our_examples_raise_no_alarm(doctor, tmp_path):
    (tmp_path / "slurm_examples").symlink_to(ROOT / "slurm_examples")
    examples = [path.read_text() for path in sorted((ROOT / "slurm_examples").glob("*.sbatch"))]
    for page in ("README.md", "docs/tutorial.md", "docs/recipes.md"):
        examples += [block for block in blocks(page, "bash") if "#SBATCH" in block]
    assert len(examples) >= 8
    assert {text: doctor(text).findings for text in examples} == {text: [] for text in examples}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (script().replace("\n", "\r\n"), "error line-ends"),
        (script().replace("\n", "\r"), "error line-ends"),
        (script().encode("utf-8-sig"), "error encoding"),
        ("\n" + script(), "error shebang"),
        (script("#SBATCH --singal=USR2@60\nsrun python train.py"), "error bad-directive"),
        (script("srun python train.py preempt.mode=manged"), "error bad-option"),
        (script('D=runs/$(date +"%F %T")\nsrun python train.py preempt.dir=$D'), "error folder-changes"),
        (script("export PREEMPT_DIR=$SLURM_TMPDIR/run\nsrun python train.py"), "warning folder-changes"),
        (script("export PREEMPT_REQUEUE=0\nsrun python train.py"), "error requeue-off"),
        (script("set -e\n#SBATCH --mem=8G\nsrun python train.py"), "warning ignored-directive"),
        (script("  #SBATCH --mem=8G\n#sbatch -N2\nsrun python train.py"), "warning ignored-directive"),
        (script("srun python train.py &"), "error no-wait"),
        (script("srun python train.py | tee -a log &\necho started\nexit 0"), "error no-wait"),
        (script("for s in 1 2; do\n  srun python train.py $s &\ndone"), "error no-wait"),
        (script("srun --container-image=a.sqsh preempt run -- python train.py"), "warning container"),
        (script(f"for s in 1 2; do D=r/$(date +%s); PREEMPT_DIR=$D {RECIPE}; done"), "error folder-changes"),
        (script(f"rm -rf preempt-runs/*\n{RECIPE}"), "error folder-changes"),
        (script(f"OUT=out\nrm -rf $OUT/\nPREEMPT_DIR=$OUT/run {RECIPE}"), "error folder-changes"),
        (script(f"PREEMPT_NAME=$RANDOM {RECIPE}"), "error folder-changes"),
        (script("srun preempt run --max-requeues 0 -- python train.py"), "error requeue-off"),
        (script("echo hello"), "warning no-launch"),
    ],
)
def test_faults_that_need_the_user(doctor, text, expected):
    assert doctor(text).found == [expected]


def test_the_runs_folder_may_be_removed_before_the_first_start_and_after_the_training(doctor):
    first = 'if [ -z "$SLURM_RESTART_COUNT" ]; then rm -rf preempt-runs; fi'
    assert doctor(script(f"set -e\n{first}\nrm -rf cache\n{RECIPE}\nrm -rf preempt-runs")).found == []


def test_the_signal_can_come_from_the_command_line_or_the_environment(doctor, monkeypatch):
    assert doctor(script(signal="USR1@120"), "--strict").code == 1
    assert doctor(script(signal="USR1@120"), "--signal", "usr1").found == []
    monkeypatch.setenv("SBATCH_SIGNAL", "HUP@120")
    [finding] = doctor(script()).findings
    assert (finding["code"], finding["edits"]) == ("wrong-signal", [])
    assert "environment" in finding["message"]


def test_a_wrapper_is_read_and_nothing_is_run(doctor, tmp_path):
    text = script("X=$(touch ran)\nsrun preempt run -- bash go.sh preempt.signal=USR1", "USR1@120")
    (tmp_path / "go.sh").write_text('touch ran\npython train.py "$@"\n')
    assert doctor(text).found == []
    (tmp_path / "go.sh").write_text('python train.py "$@" >log\n')
    assert (doctor(text).found, doctor(text).mended()) == (TRUNCATED, text)
    (tmp_path / "go.sh").write_text('bash go.sh\npython train.py "$@"\n')
    assert doctor(text).found == ["warning not-followed"]
    assert not (tmp_path / "ran").exists()


def test_a_sourced_file_sets_options_and_the_folder(doctor, tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/fit.py").write_text(GUARDED)
    (tmp_path / "env.sh").write_text("export PREEMPT_SIGNAL=USR1\ncd src\n")
    assert doctor(script("source env.sh\nsrun python fit.py", "USR1@120")).found == []
    assert doctor(script("source env.sh\nsrun python train.py", "USR1@120")).found == ["warning no-guard"]
    assert doctor(script("[ -f x ] && source env.sh\nsrun python train.py")).found == [
        "warning option-unread"
    ]


@pytest.mark.parametrize(
    ("folder", "body", "options"),
    [
        ("preempt-runs/job.sbatch-12_3/train", "srun python train.py", ()),
        ("preempt-runs/my_run-12/train", "#SBATCH -J 'my run'\nsrun python train.py", ()),
        ("out/7", "export PREEMPT_DIR=out/$SLURM_JOB_ID\nsrun python train.py", ()),
        ("sweep/0/train", "srun python train.py", ("--run-dir", "sweep")),
    ],
)
def test_the_measured_save_is_found_and_sets_the_lead(doctor, tmp_path, folder, body, options):
    (tmp_path / folder).mkdir(parents=True)
    Record(tmp_path / folder, 0).add("save", seconds=100)
    Record(tmp_path / folder, 0).add("save", seconds=90, signal_to_saved_s=140)
    diagnosis = doctor(script(body), *options)
    assert diagnosis.found == ["warning grace-too-short", "warning lead-too-short"]
    assert "--signal=USR2@280\n" in diagnosis.mended()
    assert diagnosis.outcomes["scancel"]["saves"] is False


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["missing.sbatch"], "missing.sbatch cannot be read"),
        (["."], "Is a directory"),
        (["/dev/null"], "is empty"),
        ([sys.executable], "is not a text file"),
        (["long.sbatch"], "is over 512 KiB"),
        (["doubling.sbatch"], "is over 4 MiB"),
        (["--signal", "KILL"], "cannot be caught"),
        (["--run-dir", "nowhere"], "nowhere holds no record.jsonl"),
    ],
)
def test_bad_input_exits_2(doctor, tmp_path, capsys, words, said):
    (tmp_path / "long.sbatch").write_text(script(f"{RECIPE}\n" * 15_000))
    (tmp_path / "doubling.sbatch").write_text(script("X=x\n" + "X=$X$X\n" * 99))
    assert main(["doctor", *words]) == 2
    assert said in capsys.readouterr().err


PIECES = (
    "srun python torchrun preempt run -- exec bash -c eval export X= $X ${X $( ( ) ` ' \" \\ # ; | & > <<E "
    "-m trap TERM wait timeout sbatch if then fi case esac while do done { } [ ] && || exit"
)


@settings(
    max_examples=60, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
@given(
    st.lists(st.sampled_from([*PIECES.split(), *" " * 20, "\n", "\n#SBATCH ", "-t", "--signal"]), max_size=30)
)
def test_any_text_gets_a_verdict(doctor, pieces):
    diagnosis = doctor("#!/bin/bash\n" + "".join(pieces))
    assert diagnosis.code == (not diagnosis.report["ok"])


def test_the_manuals_report_is_the_one_printed(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(GUARDED)
    (tmp_path / "train.sbatch").write_text(blocks("docs/doctor.md", "bash")[0])
    assert main(["doctor", "train.sbatch"]) == 1
    assert " ".join(blocks("docs/doctor.md", "text")[0].split()) in " ".join(capsys.readouterr().out.split())


def test_piped_output_is_plain_and_needs_neither_slurm_nor_torch(sandbox):
    line = f"srun torchrun train.py [bold]x[/] :smile: \x1b[2J {'x' * 200}"
    (sandbox.folder / "[red].sh").write_text(script(line))
    command = sys.executable, "-X", "importtime", "-m", "preempt", "doctor", "[red].sh"
    process = sandbox.start(*command, env={"PATH": "/nowhere"})
    assert process.wait() == 1
    assert f"  - {line}\n".replace("\x1b", "\\x1b") in process.output
    assert "[red].sh:4: " in process.output
    assert re.search(r"\| +rich$", process.output, re.MULTILINE)
    assert not re.search(r"\| +torch$", process.output, re.MULTILINE)


def test_only_the_doctor_imports_the_parser(sandbox):
    code = "import sys, preempt._tools.cli.doctor; sys.exit('tree_sitter' in sys.modules)"
    process = sandbox.start(sys.executable, "-c", code)
    assert process.wait() == 0, process.output


def test_json_is_versioned(doctor, capsys):
    assert main(["doctor", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["command"], report["version"], report["script"]) == ("doctor", 1, None)
    assert list(report["outcomes"]) == ["preemption", "time_limit", "scancel"]


@pytest.mark.parametrize(("array", "severity"), [("0-3", "error"), ("0-3%1", "warning")])
def test_array_tasks_that_share_a_folder(doctor, array, severity):
    text = script(f"#SBATCH --array={array}\nPREEMPT_DIR=runs/one srun python train.py")
    assert doctor(text).found == [f"{severity} folder-shared"]


@pytest.mark.parametrize(
    ("lines", "found"),
    [
        ("#SBATCH --dependency=singleton\nsrun preempt run --", ["warning chain-starts-over"]),
        ("#SBATCH --dependency=singleton\nsrun preempt run --chain --", []),
        ("#SBATCH --array=1-9%1 --no-requeue\nsrun preempt run --chain --", []),
        ("#SBATCH --array=1-9\nsrun preempt run --chain --", ["error chain-overlaps"]),
    ],
)
def test_chains(doctor, lines, found):
    diagnosis = doctor(script(f"{lines} python train.py"))
    assert [each for each in diagnosis.found if " chain-" in each] == found
    assert (diagnosis.found == []) == ("%1" in lines)  # Only an array is sure to have a next link.
