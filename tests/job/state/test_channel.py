"""The ways between a supervisor and its guards."""

import json
import os
import signal
import socket
import sys

import pytest

from preempt._job.state import channel
from preempt._job.supervisor.server import ChannelServer
from tests.support.events import hold
from tests.support.jobs import TRAIN, at


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    server = ChannelServer()
    server.start()
    yield server
    server.close()


def test_a_guard_that_cannot_reach_the_socket_uses_the_folder(job):
    """As on another node, or in a container with a network of its own."""
    apart = ["unshare", "--map-current-user", "--net", sys.executable, TRAIN, job.spec(at(3, hold))]
    process = job.sandbox.start("preempt", "run", "--", "sh", "-c", '"$@"; true', "sh", *apart)
    process.wait_for_output("holding")
    process.signal(signal.SIGUSR2)
    assert (process.wait(), job.checkpoints()) == (75, ["step-3"]), process.output


def test_the_entries_of_a_process_outlast_it_but_its_presence_does_not(server):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as peer:
        peer.connect(channel.address(server.folder))
        peer.send(json.dumps([f"{channel.UP}a", {}]).encode())
        assert server.has_signal_reader()
        server.send(signal.SIGTERM, 5.0)  # Left unread, which makes the close a reset.
        peer.send(json.dumps([channel.OUTCOME, {"code": 75}]).encode())
    assert (server.has_signal_reader(), server.entry(channel.OUTCOME)) == (False, {"code": 75})


def test_it_works_with_no_writable_folder(sandbox):
    script = "from preempt._job.state.channel import Channel; print(Channel.inherited().is_local)"
    process = sandbox.start("preempt", "run", "--", "python", "-c", script, env={"TMPDIR": os.devnull})
    assert (process.wait(), process.output) == (0, "True\n")
