"""The lock, the record, and doing a thing once."""

import errno
import fcntl
import json
import time

import pytest

from preempt import PreemptError
from preempt._base.threads import Ticker
from preempt._base.waits import waits
from preempt._run import lock, record


@pytest.fixture
def other_node(tmp_path, monkeypatch):
    """A holder on another host, whose flock does not reach this one."""

    def unsupported(*_):
        raise OSError(errno.ENOSYS, "no flock")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    monkeypatch.setattr(waits, "lock_beat_s", 0.3)

    def beat():
        with (tmp_path / "lock").open("r+") as file:
            json.dump(
                {
                    "host": "far",
                    "pid": 1,
                    "job": "7",
                    "restart": 0,
                    "at": round(time.time() * 1000) // 1000,
                    "n": time.time_ns(),
                },
                file,
            )

    (tmp_path / "lock").touch()
    beat()
    return beat


def test_a_beating_holder_on_another_node_is_refused_and_a_silent_one_is_not(tmp_path, other_node):
    heart = Ticker("test", 0.05, other_node)
    with pytest.raises(PreemptError, match=r"in use by a live run \(job 7, pid 1 on far\)"):
        lock.Lock(tmp_path, "8", "0.0.0")
    heart.stop()
    lock.Lock(tmp_path, "8", "0.0.0").release()
    assert json.loads((tmp_path / "lock").read_text())["job"] == "8"


def test_a_requeued_job_takes_the_lock_that_its_lost_node_still_holds(tmp_path):
    (tmp_path / "lock").write_text(json.dumps({"host": "far", "job": "7", "restart": 0}))
    with (tmp_path / "lock").open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        lock.Lock(tmp_path, "7", "1.0.0").release()
    assert json.loads((tmp_path / "lock").read_text())["restart"] == 1


def test_a_torn_line_costs_only_itself(tmp_path):
    record.Record(tmp_path, 0).add("start")
    with (tmp_path / record.FILE).open("a") as file:
        file.write('{"format": 1, "event": "sa')
    record.Record(tmp_path, 1).add("start")
    assert [event["attempt"] for event in record.read(tmp_path)] == [0, 1]


def test_a_record_from_a_newer_release_is_refused(tmp_path):
    (tmp_path / record.FILE).write_text('{"format": 2}\n')
    with pytest.raises(PreemptError, match="has format 2"):
        record.read(tmp_path)


def test_without_flock_a_live_holder_on_this_node_is_refused(tmp_path, other_node):
    first = lock.Lock(tmp_path, "7", "1.0.0")
    first.beat()
    heart = Ticker("test", 0.05, first.beat)
    with pytest.raises(PreemptError, match="in use by a live run"):
        lock.Lock(tmp_path, "8", "0.0.0")
    heart.stop()
    first.release()
