"""`preempt run` must not change a program that worked without it."""

import ast
import json
import os
import signal
import sys

import pytest

from preempt._job.state import channel
from preempt._job.supervisor.server import ChannelServer
from tests.support.events import awaits_file, say
from tests.support.jobs import TRAIN
from tests.support.processes import ROOT, wait_for

RUN = (sys.executable, "-m", "preempt", "run", "--")
SITE = ROOT / "preempt/_job/supervisor/site"
IGNORES = ("sh", "-c", 'trap "" USR1 INT HUP; exec "$@"', "sh")
STARTS = (sys.executable, "-c", "import subprocess, sys; sys.exit(subprocess.call(sys.argv[1:]))")
SURVIVES = """
import os, re, signal, sys
status = open("/proc/self/status").read()
for name in sys.argv[1:]:
    signum = signal.Signals["SIG" + name]
    assert not any(int(mask, 16) >> signum - 1 & 1 for mask in re.findall(r"Sig(?:Cgt|Blk):(.*)", status))
    os.kill(os.getpid(), signum)
    print(signal.getsignal(signum).name)
"""


def output_of(sandbox, *command, env=None, code=0):
    process = sandbox.start(*command, env=env)
    assert process.wait() == code, process.output
    return process.output


@pytest.mark.parametrize("above", [(), IGNORES, RUN, IGNORES + RUN])
def test_the_command_has_the_dispositions_of_its_caller(sandbox, above):
    def masks(*prefix):
        text = output_of(sandbox, *prefix, "grep", "-E", "Sig(Ign|Blk)", "/proc/self/status")
        return [int(word, 16) for word in text.split()[1::2]]

    assert masks(*above, *RUN) == masks(*IGNORES * (above[:1] == ("sh",)))


def test_a_wrappers_trap_gets_the_warning(sandbox):
    process = sandbox.start(*RUN, "bash", "-c", "trap 'kill $!; exit 9' USR2; sleep 99 & echo up; wait")
    process.wait_for_output("up")
    process.signal(signal.SIGUSR2)
    assert process.wait() == 9


@pytest.mark.parametrize(
    ("prefix", "usr1"),
    [
        (RUN, "SIG_DFL"),
        (RUN + STARTS + STARTS, "SIG_DFL"),
        (IGNORES + RUN + STARTS, "SIG_IGN"),
        (RUN + RUN + IGNORES + STARTS, "SIG_IGN"),
    ],
)
def test_a_python_survives_the_warnings_and_sees_no_handler(sandbox, prefix, usr1):
    command = (*prefix, sys.executable, "-c", SURVIVES, "USR1", "USR2", "XCPU")
    assert output_of(sandbox, *command, env={"PREEMPT_SIGNAL": "XCPU"}).split() == [usr1, *["SIG_DFL"] * 2]


def test_sigterm_is_not_ignored_even_as_the_warning(sandbox):
    output_of(sandbox, *RUN, sys.executable, "-c", SURVIVES, "TERM", env={"PREEMPT_SIGNAL": "TERM"}, code=143)


@pytest.mark.parametrize(
    ("setting", "rest"), [("-uPYTHONPATH", ""), ("PYTHONPATH=", ""), ("PYTHONPATH=:/lib:", "::/lib:")]
)
def test_empty_entries_of_pythonpath_are_neither_dropped_nor_added(sandbox, setting, rest):
    (sandbox.folder / "preempt").symlink_to(ROOT / "preempt")  # So that `python -m` finds this very one.
    site, *others = output_of(sandbox, "env", setting, *RUN, *RUN, "printenv", "PYTHONPATH").partition(":")
    assert os.path.samefile(site.strip(), SITE) and "".join(others).strip() == rest


def test_a_script_needs_no_first_line(sandbox):
    (script := sandbox.folder / "job").write_text('echo "$1"; exit 5\n')
    script.chmod(0o755)
    path = {"PATH": f"{sandbox.folder}:{os.defpath}"}
    assert output_of(sandbox, *RUN, "job", "a b", env=path, code=5) == "a b\n"


def test_the_hook_has_the_syntax_of_an_old_python():
    tree = ast.parse((SITE / "sitecustomize.py").read_text(), feature_version=(3, 4))
    # Python 2.7 lacks these too, and `feature_version` does not refuse them.
    for node in ast.walk(tree):
        assert not isinstance(node, ast.JoinedStr | ast.Starred | ast.keyword)
        assert not (getattr(node, "annotation", None) or getattr(node, "returns", None))
        assert getattr(node, "module", None) != "__future__"


def test_the_hook_is_silent_where_the_site_has_no_file(sandbox):
    env = {"PYTHONPATH": ROOT}
    assert output_of(sandbox, *RUN, sys.executable, "-c", "pass", env=env) == ""


@pytest.mark.parametrize(
    ("ids", "code"),
    [
        ("_PREEMPT_JOB=7 SLURM_JOB_ID=8", 128 + signal.SIGUSR2),
        ("_PREEMPT_JOB=7 SLURM_JOB_ID=7", 0),
        ("_PREEMPT_JOB= SLURM_JOB_ID=8", 0),
        ("_PREEMPT_JOB= SLURM_JOB_ID=8 ENVIRONMENT=BATCH", 128 + signal.SIGUSR2),
        ("_PREEMPT_JOB=7 SLURM_JOB_ID=8 SLURM_JOB_ID_HET_GROUP_0=7 SLURM_JOB_ID_HET_GROUP_1=8", 0),
        ("_PREEMPT_JOB=7", 0),
    ],
)
def test_the_hook_only_hands_over_in_another_job(sandbox, ids, code):
    (sandbox.folder / "sitecustomize.py").write_text("import os; os.environ['SITE_RAN'] = str(os.getpid())")
    script = f"import os; assert os.environ['SITE_RAN'] == str(os.getpid()){SURVIVES}"
    command = (*RUN, "env", *ids.split(), sys.executable, "-c", script, "USR2")
    output_of(sandbox, *command, env={"PYTHONPATH": f"{sandbox.folder}:{ROOT}"}, code=code)


CHAIN = """
errors = [OSError(f"begin {n} " + "\\U0001f525" * 9000 + f" end {n}") for n in range(30)]
for error, cause in zip(errors, errors[1:]):
    error.__cause__ = cause
raise errors[0]
"""
GROUP = """
errors = [OSError(f"begin {n}  end {n}") for n in range(1, 4)]
group = ExceptionGroup("begin 0  end 0", errors[:2])
errors[0].__cause__, errors[1].__cause__ = group, errors[2]
raise group
"""


@pytest.mark.parametrize(("script", "count"), [(CHAIN, 20), (GROUP, 4)], ids=["chain", "group"])
def test_the_supervisor_hears_of_all_that_led_to_an_error(sandbox, script, count):
    if sys.version_info < (3, 11):
        script = f"from exceptiongroup import ExceptionGroup{script}"  # pytest needs it there.
    server = ChannelServer()
    server.start()
    try:
        env = {"PYTHONPATH": SITE, channel.ENV: server.folder}
        output_of(sandbox, sys.executable, "-c", script, env=env, code=1)
        (entry,) = wait_for(lambda: server.entries(channel.ERROR), "the report", 5).values()
    finally:
        server.close()
    lines = entry["text"].splitlines()
    assert len(lines) == count and len(json.dumps(entry)) < channel.MAX_MESSAGE
    assert all(f": begin {n} " in line and f" end {n}" in line for n, line in enumerate(lines))


def test_a_wrapper_with_only_a_trap_on_exit_is_not_sent_the_warning_of_its_ranks(job):
    """Bash then catches every signal, and would die of this one."""
    spec = job.spec(before=lambda me: (say("importing"), awaits_file("go")(me)))
    wrapper = ["bash", "-c", 'trap "echo cleaned up" EXIT; "$@"; echo "the wrapper goes on"', "bash"]
    process = job.sandbox.start("preempt", "run", "--", *wrapper, sys.executable, TRAIN, spec)
    process.wait_for_output("importing")
    process.signal(signal.SIGUSR2)
    (job.sandbox.folder / "go").touch()
    assert process.wait() == 75 and "the wrapper goes on" in process.output, process.output


def test_a_python_still_survives_the_warning_after_its_guard(job):
    def is_warned(_me):
        os.kill(os.getpid(), signal.SIGUSR2)
        say(f"the signal is {signal.getsignal(signal.SIGUSR2).name}")

    process = job.sandbox.start("preempt", "run", "--", sys.executable, TRAIN, job.spec(after=is_warned))
    assert process.wait() == 0 and "the signal is SIG_DFL" in process.output, process.output
