import contextlib
import json
import os
import re
import shutil
import signal
import socket
import time
from pathlib import Path

import pytest

from preempt._base.waits import waits
from preempt._run import history, lock, record
from preempt._tools.cli import main
from preempt.errors import PreemptError
from tests.support.docs import blocks
from tests.support.events import hold, raises
from tests.support.jobs import at, send
from tests.support.processes import ROOT, wait_for
from tests.tools.conftest import HERE

FIXTURE = HERE / "format1"


def test_a_format_1_record_is_read_as_attempts(cli):
    report = cli.json("status", FIXTURE)
    (run,) = report["runs"]
    assert (report["version"], run["state"], run["step"], run["run_id"]) == (
        1,
        "finished",
        2840,
        "5f0c1e9ab2d4",
    )
    keys = ("outcome", "first_step", "last_step", "lost_steps", "signal_to_saved_s", "queue_s", "kept_s")
    assert [tuple(attempt[key] for key in keys) for attempt in run["attempts"]] == [
        ("stopped", 0, 1200, 0, 21, None, 2400),
        ("killed", 1200, 2400, 300, None, 960, 1800),
        ("finished", 2100, 2840, 0, None, 480, 1500),
    ]
    assert run["kept_share"] == 5700 / 8000


def test_the_manual_shows_what_is_printed(cli, sandbox):
    shutil.copytree(FIXTURE, sandbox.folder / "preempt-runs/gpt-812/train")
    found = {"format": 1, "event": "found", "at": 1767227430.0, "attempt": 0}
    with (sandbox.folder / "preempt-runs/gpt-812/train" / record.FILE).open("a") as file:
        print(json.dumps(found | {"names": ["best_loss", "scheduler (CosineAnnealingLR)"]}), file=file)
    assert cli.run("status", env={"PYTHONIOENCODING": "utf-8"}) == blocks("docs/status.md", "text")[0]
    assert "###" in cli.run("status", env={"PYTHONIOENCODING": "ascii"})


def test_a_record_cut_at_any_byte_is_shown(tmp_path, capsys):
    whole = (FIXTURE / record.FILE).read_bytes()
    for size in range(0, len(whole), 37):
        (tmp_path / record.FILE).write_bytes(whole[:size] + b'\0\0\n{"format": 1, "event": "end"}\n[1]')
        assert main(["status", str(tmp_path)]) == 0
    assert "killed at step 2840" in capsys.readouterr().out


def test_steps_behind_a_damaged_checkpoint_are_lost_too():
    events = record.read(FIXTURE)
    next(event for event in events if (event["event"], event["attempt"]) == ("resume", 2))["step"] = 900
    assert [each.lost_steps for each in history.summarize(FIXTURE, events).attempts] == [300, 1200, 0]


def test_a_sweep_has_a_row_a_run(cli, sandbox):
    for name in ("10", "2", "[red]\x1b"):
        shutil.copytree(FIXTURE, sandbox.folder / "sweep" / name / "train")
    (sandbox.folder / "sweep/latest").symlink_to("10")
    cut = sandbox.folder / "sweep/2/train" / record.FILE
    cut.write_text("".join(cut.read_text().splitlines(keepends=True)[:9]))
    rows = [line.split()[:4] for line in cli.run("status", "sweep").splitlines() if "812" in line]
    assert rows == [
        ["2/train", "812", "killed", "2100"],
        ["10/train", "812", "finished", "2840"],
        ["[red]\\x1b/train", "812", "finished", "2840"],
    ]
    cli.run("status", "--check", "sweep", code=1)
    cli.run("status", "--check", "sweep/10", FIXTURE)


def test_bad_input(cli, sandbox):
    assert "preempt-runs does not exist" in cli.run("status", code=2)
    assert "holds no run" in cli.run("status", ".", code=2)
    (sandbox.folder / record.FILE).write_text('{"format": 2}\n')
    assert "Upgrade" in cli.run("status", ".", code=2)


@pytest.fixture
def as_an_ordinary_user(tmp_path, monkeypatch):
    """The result is a context manager. Root may read any folder, so inside it the test is not root."""
    tmp_path.chmod(0o755)
    monkeypatch.chdir(tmp_path)

    @contextlib.contextmanager
    def as_user():
        before = os.geteuid()
        os.seteuid(before or 65534)
        try:
            yield
        finally:
            os.seteuid(before)

    return as_user


@pytest.mark.parametrize("name", ["sweep", "sweep/closed", "sweep/closed/train"])
def test_a_folder_that_cannot_be_read_is_not_called_empty(as_an_ordinary_user, name):
    shutil.copytree(FIXTURE, "sweep/closed/train")
    os.chmod("sweep/closed", 0)
    with as_an_ordinary_user(), pytest.raises(PreemptError, match="cannot be read: Permission denied"):
        history.find(Path(name))
    os.chmod("sweep/closed", 0o755)


def test_running_is_told_from_killed_and_the_manual_has_every_field(cli, job):
    job.run(send("USR2", 2), codes=[75])
    (rank,) = job.start(at(6, hold, attempt=1), size=1)
    rank.wait_for_output("holding")
    wait_for(lambda: history.read(job.dir).step == 5, "a heartbeat")
    rank.signal(signal.SIGSTOP)  # Suspended is not dead.
    assert cli.json("status", job.dir)["runs"][0]["state"] == "running"
    rank.signal(signal.SIGKILL)
    rank.wait()
    killed = history.read(job.dir)
    assert (killed.state, killed.step, killed.saved_step, killed.lost_steps) == ("killed", 5, 2, 3)
    job.run(at(4, raises(ZeroDivisionError), attempt=2), codes=[1])
    assert "ZeroDivisionError" in cli.run("status", job.dir)
    assert [each.lost_steps for each in history.read(job.dir).attempts] == [0, 3, 1]

    rows = dict(re.findall(r"^\| `(\w+)` \|(.*)\|$", (ROOT / "docs/status.md").read_text(), re.MULTILINE))
    for event in record.read(job.dir):
        assert event.keys() - {"format", "event", "at", "attempt"} <= set(rows[event["event"]].split("`"))


@pytest.mark.parametrize(
    ("age_s", "beats", "alive"), [(1, True, True), (1, False, False), (500, False, False)]
)
def test_on_another_node_only_the_heartbeat_tells(tmp_path, monkeypatch, age_s, beats, alive):
    beat = {"host": f"not-{socket.gethostname()}", "pid": 1, "at": time.time() - age_s}
    (tmp_path / lock.FILE).write_text(json.dumps(beat))
    monkeypatch.setattr(waits, "lock_beat_s", 0.1)
    if beats:
        later = json.dumps({**beat, "at": time.time()})
        monkeypatch.setattr(time, "sleep", lambda _: (tmp_path / lock.FILE).write_text(later))
    assert history.is_alive(tmp_path) is alive
