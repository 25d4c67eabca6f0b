import threading

import pytest
import torch

from preempt._checkpoint.disk import copy_buffer, files
from preempt._checkpoint.disk.files import write_file
from preempt._checkpoint.save import memory, saving
from preempt._ranks.peers import Alone
from preempt.errors import CheckpointError
from tests.checkpoint.helpers import Run


@pytest.fixture
def disk(monkeypatch):
    """Holds the saving thread back, before its first write, until this event is set."""
    go, finish = threading.Event(), files.Writer.finish

    def held(writer):
        assert threading.current_thread().name == "preempt-save"
        assert go.wait(30)
        return finish(writer)

    monkeypatch.setattr(files.Writer, "finish", held)
    yield go
    go.set()


def test_training_may_change_everything_once_the_call_returns(run, disk, monkeypatch):
    monkeypatch.setattr(copy_buffer, "_BLOCK", 3 << 20)
    for step in (1, 2):
        disk.clear()
        weights, history, threads = torch.arange(1e6) * step, [step], []

        def hook(folder, weights=weights, history=history, threads=threads):
            threads.append(threading.current_thread())
            write_file([weights, history], folder / "sub/native.pt")

        future = run.start(step, [hook], state={"value": [weights, history]})
        weights.zero_()
        history.append(0)
        assert not list(run.folder.glob(".preempt-staging-*/**/*.pt"))
        disk.set()
        native = torch.load(future.result(30).path / "sub/native.pt", mmap=True, weights_only=True)
        for tensor, numbers in (native, run.value()):
            assert torch.equal(tensor, torch.arange(1e6) * step)
            assert numbers == [step]
        assert threads == [threading.main_thread()]
    run.manager.close()


@pytest.mark.parametrize("through_hook", [False, True])
def test_without_room_for_a_copy_the_state_goes_straight_to_disk(run, monkeypatch, caplog, through_hook):
    monkeypatch.setattr(memory, "spare_memory", lambda: 1 << 20)
    copied, copy = [], copy_buffer.CopyBuffer.copy
    monkeypatch.setattr(
        copy_buffer.CopyBuffer, "copy", lambda self, data: copied.append(len(data)) or copy(self, data)
    )
    state = {"value": [torch.full((100_000,), float(n)) for n in range(9)]}
    for step in (1, 2):
        copied.clear()
        if through_hook:
            future = run.start(step, [lambda folder: write_file(state, folder / "a.pt")], state={})
            loaded = torch.load(future.result(30).path / "a.pt")["value"]
            assert run.restore(state={}).step == step
        else:
            future = run.start(step, state=state)
            assert future.done()
            loaded = run.value()
        assert all(map(torch.equal, loaded, state["value"]))
        assert sum(copied) <= 2 << 20
    assert through_hook or caplog.text.count("does not fit in memory") == 1


def test_peers_that_need_the_training_thread_get_a_foreground_save(tmp_path):
    peers = Alone()
    peers.any_thread = False
    assert Run(tmp_path, peers).start(1, state={}).result(0).path == tmp_path / "step-1"


def test_failures_arrive_in_the_future(run, monkeypatch):
    assert isinstance(run.start(1, [lambda _: 1 / 0]).exception(0), CheckpointError)

    def lost(*_):
        raise SystemExit(75)

    monkeypatch.setattr(saving.Save, "commit", lost)
    assert isinstance(run.start(1).exception(30), SystemExit)


CGROUPS = {
    "v1": ("4:memory:/job/task\n1:cpu:/other\n0::/", "memory/job", "limit_in_bytes usage_in_bytes total_"),
    "v2": ("0::/job/task", "job", "max current "),
}


@pytest.mark.parametrize("version", CGROUPS)
def test_the_limit_of_an_enclosing_cgroup_counts_and_its_page_cache_does_not(tmp_path, version):
    membership, job, names = CGROUPS[version]
    limit, usage, prefix = names.split(" ")
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(membership)
    for level, most in ((job, 5000), (f"{job}/task", "max" if version == "v2" else 1 << 62)):
        group = tmp_path / "sys/fs/cgroup" / level
        group.mkdir(parents=True)
        (group / f"memory.{limit}").write_text(f"{most}\n")
        (group / f"memory.{usage}").write_text("4500\n")
        (group / "memory.stat").write_text(f"anon 4000\n{prefix}inactive_file 300\n{prefix}active_file 200\n")
    assert memory.spare_memory(tmp_path) == 800
    assert memory.spare_memory(tmp_path / "nowhere") > 1 << 20
