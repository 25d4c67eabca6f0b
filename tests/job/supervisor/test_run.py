"""`preempt run` with no scheduler."""

import atexit
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.support.events import awaits_file, encode, hang, hold, raises, say, sleeps
from tests.support.internals import restart_env
from tests.support.jobs import TRAIN, at, recorded, results, send, stops, undisturbed
from tests.support.processes import calling, free_port, wait_for
from tests.support.terminal import Terminal


def run(sandbox, *command, options=(), env=None):
    return sandbox.start("preempt", "run", *options, "--", *command, env=env)


def torchrun(spec, size=2, *options):
    return ["torchrun", "--nproc-per-node", size, "--master-port", free_port(), *options, TRAIN, spec]


def signal_tree(process, signum):
    for each in [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]:
        each.send_signal(signum)


@pytest.mark.parametrize(
    ("command", "code"),
    [
        (["true"], 0),
        (["sh", "-c", "exit 7"], 7),
        (["sh", "-c", "kill -9 $$"], 137),
        (["no such; thing"], 127),
        (["/"], 126),
    ],
)
def test_the_exit_code_is_the_commands(sandbox, command, code):
    assert run(sandbox, *command).wait() == code


def test_arguments_stay_text(sandbox):
    words = ["a b", "$HOME", "--restart", "--", "';", ""]
    process = run(sandbox, sys.executable, "-c", "import json, sys; print(json.dumps(sys.argv[1:]))", *words)
    assert process.wait() == 0
    assert json.loads(process.output) == words


@pytest.mark.parametrize(
    ("options", "told"), [(["--signal", "KILL", "--", "true"], "cannot be caught"), ([], "nothing to run")]
)
def test_bad_input_is_refused_first(sandbox, options, told):
    process = sandbox.start("preempt", "run", *options)
    assert process.wait() == 2
    assert told in process.output


def test_it_imports_no_framework(sandbox):
    process = sandbox.start(sys.executable, "-X", "importtime", "-m", "preempt", "run", "--", "true")
    assert process.wait() == 0
    imported = {line.split("|")[-1].strip().split(".")[0] for line in process.output.splitlines()}
    assert "preempt" in imported and not imported & {"torch", "numpy", "omegaconf", "rich"}


def test_the_sites_own_sitecustomize_still_runs(sandbox):
    (sandbox.folder / "sitecustomize.py").write_text("import os; os.environ['SITE_RAN'] = str(os.getpid())")
    check = "import os; assert os.environ['SITE_RAN'] == str(os.getpid())"
    process = run(sandbox, sys.executable, "-c", check, env={"PYTHONPATH": sandbox.folder})
    assert process.wait() == 0, process.output


def test_the_command_keeps_the_terminal(sandbox):
    terminal = Terminal(sandbox, "preempt", "run", "--", "sh", "-c", "echo ask; read answer; exit $answer")
    terminal.wait_for_output("ask")
    terminal.type("6\n")
    assert terminal.wait() == 6


def test_it_waits_for_descendants_that_the_command_leaves(sandbox):
    assert run(sandbox, "sh", "-c", "setsid sh -c 'sleep 1; touch late' & exit 0").wait() == 0
    assert (sandbox.folder / "late").exists()


def test_what_a_failed_command_leaves_is_ended(sandbox):
    process = run(sandbox, "sh", "-c", "(trap '' TERM; exec setsid sleep 999) & exit 3")
    assert process.wait() == 3
    assert "sleep (pid" in process.output and not sandbox.survivors()


@pytest.mark.parametrize("victim", ["supervisor", "group", "subreaper"])
def test_nothing_is_left_when_it_is_killed(sandbox, victim):
    process = run(
        sandbox, "sh", "-c", "setsid sh -c 'echo up; sleep 999' & sleep 999", env={"TMPDIR": sandbox.folder}
    )
    process.wait_for_output("up")
    subreaper = psutil.Process(process.pid).children()[0].pid
    os.kill(
        {"supervisor": process.pid, "group": -process.pid, "subreaper": subreaper}[victim], signal.SIGKILL
    )
    assert process.wait() in (-9, 137)
    sandbox.close()
    assert not list(sandbox.folder.glob(".launch-*"))


@pytest.mark.parametrize(("signum", "code"), [(signal.SIGTERM, 143), (signal.SIGINT, 130)])
def test_a_command_with_no_guard_can_still_be_stopped(sandbox, signum, code):
    # A suite that a shell has put in the background would pass on its deafness to Ctrl-C.
    process = run(sandbox, "env", "--default-signal=INT", "sh", "-c", "echo up; sleep 999")
    process.wait_for_output("up")
    process.signal(signum)
    assert process.wait() == code


def test_a_handler_of_the_users_gets_the_warning_even_one_from_before_it(sandbox):
    def program():
        say("up")
        wait_for(Path("go").exists)
        signal.signal(signal.SIGUSR2, lambda *_: os._exit(9))
        time.sleep(99)

    process = run(sandbox, "sh", "-c", '"$@"; exit $?', "sh", sys.executable, *calling(program))
    process.wait_for_output("up")
    process.signal(signal.SIGUSR2)
    (sandbox.folder / "go").touch()
    assert process.wait() == 9


@pytest.mark.parametrize(("name", "code"), [("USR2", 75), ("TERM", 143)])
def test_a_signal_during_imports_waits_for_the_guard_and_the_restore(job, name, code):
    job.run(send("USR2", 5), codes=[75])
    spec = job.spec(before=lambda me: (say("importing"), awaits_file("go")(me)))
    process = run(
        job.sandbox, "sh", "-c", '"$@"; echo the wrapper goes on', "sh", sys.executable, TRAIN, spec
    )
    process.wait_for_output("importing")
    signal_tree(process, signal.SIGUSR2) if name == "USR2" else process.signal(signal.SIGTERM)
    (job.sandbox.folder / "go").touch()
    assert process.wait() == code, process.output
    assert job.checkpoints() == ["step-5", "step-6"]
    job.finishes_exactly(1)


@pytest.mark.parametrize(
    ("whole_tree", "signum", "code"), [(False, signal.SIGUSR2, 75), (True, signal.SIGTERM, 143)]
)
@pytest.mark.soak
def test_torchrun_in_a_shell_stops_cleanly(job, whole_tree, signum, code):
    # The sleep is the save itself, which must outlast the 30 s that torchrun gives after a SIGTERM.
    spec = job.spec(at(3, hold), at("saving", sleeps(32 if whole_tree else 0)))
    process = run(job.sandbox, "bash", "-c", '"$@"; echo', "bash", *torchrun(spec))
    wait_for(lambda: process.output.count("holding") == 2, lambda: process.output)
    signal_tree(process, signum) if whole_tree else process.signal(signum)
    assert process.wait() == code, process.output
    assert len(stops(process.output)) == 2 and job.checkpoints() == ["step-3"]
    assert "Traceback" not in process.output and "elastic" not in process.output, process.output
    job.finishes_exactly()


@pytest.mark.soak
def test_accelerate_launch_stops_cleanly(job):
    process = run(job.sandbox, "accelerate", "launch", "--cpu", TRAIN, job.spec(at(3, hold)))
    process.wait_for_output("holding")
    signal_tree(process, signal.SIGUSR2)
    assert process.wait() == 75, process.output
    assert "Traceback" not in process.output


@pytest.mark.parametrize(
    ("event", "code", "tracebacks"),
    [
        (at(3, raises(KeyError), rank=1), 1, 1),
        (at(3, raises(SystemExit(9)), rank=1), 9, 0),
        (send("STOP", 3, rank=1), 75, 0),
    ],
    ids=["raises", "exits", "freezes"],
)
@pytest.mark.soak_cases("freezes", "exits")
def test_torchrun_ends_with_the_true_reason(job, event, code, tracebacks):
    process = run(job.sandbox, *torchrun(job.spec(event, options={"peer_timeout_s": 5})))
    assert process.wait() == code, process.output
    assert process.output.count("Traceback") == tracebacks, process.output


@pytest.mark.soak
def test_restart_runs_the_whole_cycle_with_no_scheduler(sandbox):
    events = [send("USR2", 3, rank=1), send("KILL", 7, rank=1, attempt=1)]
    process = run(sandbox, *torchrun(encode(*events)), options=["--restart"])
    assert process.wait(180) == 0, process.output
    assert process.output.count("running the command again") == 2
    assert recorded(sandbox.folder, "end", "outcome") == ["stopped", "lost", "finished"]
    assert results(sandbox.folder) == undisturbed(2)
    assert len(list(sandbox.folder.glob("preempt-runs/*/*/record.jsonl"))) == 1


@pytest.mark.parametrize(("requeue", "code", "finished"), [(False, 143, 1), (True, 0, 2)])
@pytest.mark.soak
def test_a_wrappers_next_training_does_not_hide_a_stop(sandbox, requeue, code, finished):
    stop = at(3, lambda me: me.guard.request_stop(requeue=requeue))
    specs = encode(stop), encode(at(1, raises(ZeroDivisionError), attempt=None)), encode()
    wrapper = ["sh", "-c", 'for spec; do python "$0" "$spec"; done', TRAIN, *specs]
    process = run(sandbox, *wrapper, options=["--restart"])
    assert process.wait(180) == code, process.output
    assert len(list(sandbox.folder.glob("preempt-runs/*/*/finished.json"))) == finished


@pytest.mark.soak
def test_a_wrappers_next_training_does_not_hide_a_stop_at_the_requeue_cap(sandbox):
    capped = encode(at(3, lambda me: me.guard.request_stop()), options={"max_requeues": 0})
    process = run(sandbox, "sh", "-c", 'for spec; do python "$0" "$spec"; done', TRAIN, capped, encode())
    assert process.wait() == 1, process.output
    assert len(list(sandbox.folder.glob("preempt-runs/*/finished.json"))) == 1


@pytest.mark.soak
def test_torchruns_own_restarts_do_not_undo_a_stop_for_good(job):
    """The first restart follows a failure. What the worker then starts on its way out must still run."""

    def stop_and_upload(me):
        atexit.register(subprocess.run, [sys.executable, "-c", "print(6 * 7)"])
        me.guard.request_stop(requeue=False)

    events = at(1, raises(SystemExit(9))), at(3, stop_and_upload, attempt=1)
    process = run(job.sandbox, *torchrun(job.spec(*events), 1, "--max-restarts=3"))
    assert process.wait() == 143, process.output
    assert job.checkpoints() == ["step-3"] and "42" in process.output.splitlines()


@pytest.mark.soak
def test_a_job_that_torchrun_restarts_in_a_new_folder_can_still_finish(sandbox):
    first = at(3, hang, when=lambda _: os.environ["TORCHELASTIC_RESTART_COUNT"] == "0")

    def time_the_first_start(me):
        if first.when(me):
            me.spec["options"] = {"hang_timeout_s": 2}

    spec = encode(first, before=time_the_first_start)
    process = run(sandbox, *torchrun(spec, 1, "--max-restarts=1"))
    assert process.wait() == 0 and "hangs" in process.output, process.output


def test_a_dir_that_is_new_after_a_restart_draws_a_warning(job):
    def attempt(restarts, folder, *events, code):
        return job.run(*events, codes=[code], env=restart_env(job.dir, restarts), options={"dir": folder})

    attempt(0, "de", send("USR2", 3), code=75)
    assert "/de is unfinished. If they are one training" in attempt(1, "fr", code=0)
    assert "is unfinished" not in attempt(1, "de", code=0)


def test_restart_obeys_the_cap(sandbox):
    process = run(sandbox, "sh", "-c", "echo ran; exit 75", options=["--restart", "--max-requeues", 2])
    assert process.wait() == 1
    assert process.output.count("ran\n") == 3 and "max_requeues=2" in process.output
