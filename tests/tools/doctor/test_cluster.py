"""The doctor's reading of scripts, settings and signals, against the real Slurm."""

import math
import re
import subprocess

import pytest

from preempt._job.slurm.times import parse_time
from preempt._run.record import Record
from preempt._tools.doctor import cluster
from preempt._tools.doctor.directives import Directives
from preempt._tools.doctor.slurm_options import parse_signal_option
from preempt._tools.doctor.source import ScriptText
from tests.tools.doctor.conftest import script

TIMES = "5 2:3 1:2:3 1-2 1-2:3 1-2:3:4 0 infinite -1 2h 1.5 $T 1:2:3:4"
SIGNALS = "b:usr2@10 RB:SIGUSR1 12@65535 USR2@65536 USR2@9s USR2:9 PWR"
SPELLINGS = ("-t5", "-t=5", "--time 5", "--time = 5", "--time= 5", "-time=5", "-Ht 5")
MAGIC = (" #SBATCH", "# SBATCH", "#sbatch", "##SBATCH", "#SLURM", "  \n\t# c\n#SBATCH")
HEADERS = [
    *(f"#SBATCH -t {time}" for time in TIMES.split()),
    *(f"#SBATCH --signal={signal}" for signal in SIGNALS.split()),
    *(f"#SBATCH {words}" for words in SPELLINGS),
    *(f"{magic} -t 5" for magic in MAGIC),
    "#SBATCH-t 5",
    "#SBATCH --time=5#c -t 6",
    "#SBATCH --time='5' -J \"a # b\" -t 6 # it's",
    "#SBATCH -J a\\#b -k -t 5",
    ESCAPED_SPACE := "#SBATCH -J a\\ b",
    "#SBATCH -J it's",
    "#SBATCH -t 5 \\\n -J x",
    "#SBATCH -t 5 \\\n#SBATCH -J x",
    "#SBATCH -t\n#SBATCH 5",
    "#SBATCH -t 5 some words",
    "#SBATCH \N{EN DASH}time=5",
    "#SBATCH -t\N{NO-BREAK SPACE}5",
    "#SBATCH --exclusive user",
    "#SBATCH --mem 1G --no-req --sig USR1@9 --job x",
    "#SBATCH --no-requeue --requeue",
    "#SBATCH --requeue=1",
    "#SBATCH --open-mode=x",
    "#SBATCH --open_mode=append",
    "#SBATCH --time=",
    "true\n#SBATCH -t 5",
    "#SBATCH -t 5\n#SBATCH hetjob\n#SBATCH -n 2",
]


def meaning(value):
    time, signal = value("time"), value("signal")
    limit = time and parse_time(time)
    return (
        limit,
        signal and parse_signal_option(signal),
        value("job-name"),
        value("no-requeue") not in (None, "requeue"),
    )


def test_directives_are_read_as_sbatch_reads_them(slurm):
    ours, theirs = {}, {}
    for header in HEADERS:
        text = f"#!/bin/bash\n{header}\ntrue\n"
        directives = Directives(ScriptText(text), {})
        ours[header] = "refused" if directives.findings else meaning(directives.value)
        command = ["sbatch", "--verbose", "--test-only"]
        done = subprocess.run(command, input=text, env=slurm.env, capture_output=True, text=True, timeout=60)
        shown = dict(re.findall(r"^sbatch: ([\w-]+) +: (.*)$", done.stderr, re.MULTILINE))
        theirs[header] = "refused" if done.returncode else meaning(shown.get)
    if theirs[ESCAPED_SPACE] == "refused":  # By 22.05, which then says so itself.
        theirs[ESCAPED_SPACE] = (None, None, "a b", False)
    assert ours == theirs


def test_no_option_of_sbatch_is_taken_for_a_slip(slurm):
    names = set(re.findall(r"--([a-z][\w-]+)", slurm.run("sbatch", "--help"))) - {"signal", "open-mode"}
    assert len(names) > 80
    text = "".join(f"#SBATCH --{name}{'=1' * ('requeue' not in name)}\n" for name in names)
    assert Directives(ScriptText(text), {}).findings == []


@pytest.mark.slurm(
    extra_conf=[
        "JobRequeue=0",
        "JobFileAppend=1",
        "PartitionName=brief Nodes=ALL MaxTime=2 PreemptMode=CANCEL",
    ]
)
def test_the_clusters_settings_decide(slurm, doctor, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", slurm.env["SLURM_CONF"])
    assert doctor(script(more="-N1")).found == ["error requeue-off"]
    assert doctor(script(more="--requeue -p mian")).found == ["warning unknown-partition"]
    brief = doctor(script(more="--requeue -p brief"))
    assert brief.found == ["error lead-too-long", "warning preemption-cancels"]
    assert brief.outcomes["preemption"]["comes_back"] is False

    def preemption(partition, body="srun python train.py", signal="USR2@120"):
        diagnosis = doctor(script(body, signal, "--requeue"), "-p", partition)
        return diagnosis.outcomes["preemption"]["seconds"], diagnosis.found

    assert preemption("main") == preemption("cancel") == (25, [])
    run = slurm.folder / "preempt-runs/job.sbatch-1/train"
    run.mkdir(parents=True)
    Record(run, 0).add("save", seconds=20)
    assert preemption("main") == (25, ["warning grace-too-short"])
    assert preemption("high,nograce,main") == (10, ["error grace-too-short"])
    assert preemption("main", "exec python train.py", "B:USR2@120") == (10, ["error grace-too-short"])
    assert preemption("high") == (None, [])


def test_grace_time_can_belong_to_a_qos():
    settings = {"PreemptType": "preempt/qos", "PreemptMode": "GANG,REQUEUE"}
    partitions = "PartitionName=gpu Default=YES GraceTime=5 DefaultTime=NONE MaxTime=UNLIMITED"
    levels = "normal|00:00:00|cluster\nlow|00:02:30|cancel\n"
    found = [cluster.parse(settings, partitions, levels, None, qos) for qos in ("low", "normal", None)]
    assert [(one.preempt_mode, one.grace_s) for one in found] == [
        ("CANCEL", 150),
        ("REQUEUE", 0),
        ("REQUEUE", None),
    ]
    assert found[0].limit_s == math.inf


TRAIN = """\
import os, signal, time
def the_guard_that_this_stands_in_for():
    import preempt
    preempt.Guard()
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2, signal.SIGTERM])
print("up")
signal.sigwait([signal.SIGUSR2, signal.SIGTERM])
time.sleep(1)
open("saved-" + os.environ["SLURM_JOB_ID"], "w").close()
"""


@pytest.mark.slurm(proctrack="pgid", kill_wait_s=5)
def test_python_gets_to_save_exactly_where_the_doctor_says(slurm, doctor):
    (slurm.folder / "train.py").write_text(TRAIN)
    python = "python -S train.py"
    cases = [
        (f"srun {python}", "USR2", "time_limit"),
        (f"exec {python}", "B:USR2", "time_limit"),
        (f"exec srun {python}", "B:USR2", "time_limit"),
        (f"srun {python}", "USR2", "scancel"),
        (f"exec {python}", "USR2", "scancel"),
        (f"exec srun {python}", "USR2", "scancel"),
        (python, "USR2", "scancel"),
    ]
    # The warning must be due before the guard's timer, which this script lacks.
    texts = {case: script(case[0], f"{case[1]}@300") for case in cases}
    jobs = {case: slurm.sbatch(texts[case], options=["--mem=10"]) for case in cases}
    for (_, signal, event), job in jobs.items():
        job.wait_for_output("up")
        job.cancel() if event == "scancel" else job.signal("USR2", batch=signal.startswith("B:"))
    for job in jobs.values():
        job.wait()
    saved = {case: (slurm.folder / f"saved-{job.id}").exists() for case, job in jobs.items()}
    assert {case: doctor(texts[case]).outcomes[case[2]]["saves"] for case in cases} == saved
