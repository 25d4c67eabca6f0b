"""When periodic saves come, which of them stay, and who hears of them."""

import threading
import time
from pathlib import Path

import pytest

import preempt
from preempt._base.waits import waits
from preempt._training import save_schedule
from preempt._training.save_schedule import SaveSchedule
from tests.support import internals
from tests.support.events import awaits_file, hang, raises, touches
from tests.support.jobs import at, recorded, send
from tests.support.processes import wait_for


def gaps(monkeypatch, *, stall_s, write_s, slowdown=1.0, **options):
    """The seconds before each of five saves, on a clock of our own, with steps of a second."""
    now = [0.0]
    monkeypatch.setattr(save_schedule.time, "monotonic", lambda: now[0])
    schedule, steps, found, since = SaveSchedule(preempt.Config(**options)), 0, [], 0.0
    schedule.start(0, None, 0.0)
    while len(found) < 5:
        now[0], steps = now[0] + 1, steps + 1
        if schedule.tick(steps):
            found.append(now[0] - since)
            began, now[0] = now[0], now[0] + stall_s
            schedule.on_begin(steps, stall_s)
            while now[0] < began + write_s:
                now[0], steps = now[0] + slowdown, steps + 1
                assert not schedule.tick(steps)
            schedule.on_end(write_s)
            since = now[0]
    return found


@pytest.mark.parametrize(
    ("costs", "options", "expected"),
    [
        ({"stall_s": 0.1, "write_s": 1}, {}, 60),
        ({"stall_s": 3, "write_s": 5}, {}, 300),
        ({"stall_s": 3, "write_s": 5}, {"save_overhead": 0.03}, 100),
        ({"stall_s": 1, "write_s": 9, "slowdown": 2}, {}, 500),  # Four steps take eight seconds.
        ({"stall_s": 0.1, "write_s": 50}, {}, 450),  # The disk's share.
        ({"stall_s": 100, "write_s": 100}, {}, 1800),
        ({"stall_s": 0.1, "write_s": 1}, {"save_overhead": "off"}, 1800),
        ({"stall_s": 0.1, "write_s": 1}, {"save_every_s": 1800}, 1800),
        ({"stall_s": 3, "write_s": 5}, {"save_every_s": 10}, 10),
        ({"stall_s": 0.1, "write_s": 1}, {"save_every_steps": 10**6}, 1800),
    ],
)
def test_the_interval_follows_the_cost_unless_one_is_set(monkeypatch, costs, options, expected):
    assert gaps(monkeypatch, **costs, **options)[-1] == pytest.approx(expected, abs=1.5)


def test_save_overhead_stays_off_through_a_config():
    assert preempt.Config(preempt.Config(save_overhead="off")).save_overhead is None
    with pytest.raises(preempt.PreemptError, match=r"save_overhead=5 .* 0\.01 for 1%"):
        preempt.Config(save_overhead=5)


def test_with_no_setting_a_kill_loses_only_what_came_since_a_cheap_save(job):
    due = at(3, lambda me: wait_for(lambda: internals.notice_is_pending(me.guard)), rank=0)
    saved = at(7, lambda me: wait_for(lambda: recorded(me.guard.dir, "save")))
    job.run(due, saved, send("KILL", 7), codes=[-9, -9], env=internals.waits_env(save_gap_s=0.2))
    job.finishes_exactly()
    assert job.steps("resume")[-1] > 0


def test_failures_of_saves_that_nobody_asked_for_are_not_fatal_sooner(tmp_path, monkeypatch):
    monkeypatch.setattr(waits, "save_gap_s", 0.01)
    tries = []
    with preempt.Guard(dir=tmp_path) as guard:
        guard.resume(state={})
        guard.on_checkpoint(lambda _: tries.append(1) or (len(tries) < 5 and 1 / 0))
        wait_for(lambda: guard.step() or recorded(tmp_path, "save"))
    assert len(tries) > 4


def test_milestones_are_saved_and_never_pruned(job):
    job.run(send("USR2", 6), codes=[75, 75], options={"keep_every_steps": 4, "keep": 1})
    job.finishes_exactly(options={"save_every_steps": 1, "keep": 1})
    assert job.checkpoints() == ["step-12", "step-4"]


def test_on_commit_has_each_folder_whole_however_slow_it_is(tmp_path):
    seen, go = [], threading.Event()
    with preempt.Guard(dir=tmp_path, save_every_steps=1, keep=1) as guard:
        guard.resume(state={})

        @guard.on_commit
        def upload(folder):
            assert go.wait(60)
            seen.append((folder.name, (folder / "preempt-manifest.json").exists()))

        guard.on_commit(lambda _: 1 / 0)
        for _ in range(4):
            guard.step()
        internals.wait_for_saves(guard)
        go.set()
    assert seen[:4] == [(f"step-{n}", True) for n in (1, 2, 3, 4)]
    assert [path.name for path in tmp_path.glob("step-*")] == ["step-4"]


def uploads(action):
    def upload(me):
        me.guard.on_commit(lambda folder: (action(me), Path(f"{folder.name}-by-{me.rank}").touch()))

    return at("entered", upload, attempt=None)


def test_an_upload_that_hangs_costs_no_stop_and_is_repeated(job):
    output = job.run(uploads(hang), send("USR2", 3), codes=[75, 75], options={"lead_s": 4})
    assert "on_commit is not through with" in output
    assert job.events("end", "outcome") == ["stopped"]
    job.run(uploads(lambda _: None), codes=[0, 0])
    assert {path.name for path in job.sandbox.folder.glob("step-*")} == {"step-3-by-0", "step-12-by-0"}


def test_a_stop_waits_for_an_upload(job):
    slow = uploads(lambda me: (awaits_file("left")(me), time.sleep(0.3)))
    job.run(slow, send("USR2", 3), at("teardown", touches("left")), codes=[75])
    assert (job.sandbox.folder / "step-3-by-0").exists()


def test_an_upload_that_exits_costs_nothing(job):
    assert "hook failed" in job.run(uploads(raises(SystemExit(3))), send("USR2", 3), codes=[75])


def test_a_script_that_saves_itself_is_told_when_and_goes_on_from_there(tmp_path, monkeypatch):
    due = []
    with pytest.raises(KeyError), preempt.Guard(dir=tmp_path, save_every_steps=3) as guard:
        while not guard.should_stop():
            due += [guard.steps] * guard.save_due
            if guard.steps == 8:
                raise KeyError
    assert due == [3, 6] and not list(tmp_path.glob("step-*"))
    monkeypatch.setattr(waits, "save_gap_s", 0.05)
    with preempt.Guard(dir=tmp_path) as guard:
        guard.resume()
        assert guard.steps == 6
        for _ in range(2):
            wait_for(lambda: not guard.should_stop() and guard.save_due)
