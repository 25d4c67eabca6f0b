"""The real agreement and liveness code, with simulated ranks, against a real TCPStore.

Run `python -m benchmarks.scale`. It exits 1 if a target is missed. Each rank has its own two connections
and threads, and the ranks are spread over a few processes. The verdict's one broadcast needs a process
group, so it is left out. Slurm's calls are counted with real ranks, on a private cluster.
"""

import collections
import dataclasses
import datetime
import functools
import multiprocessing
import os
import resource
import statistics
import tempfile
import threading
import time
from pathlib import Path

from benchmarks._report import Report, parser
from tests.support import slurm
from tests.support.processes import free_port

WARNED_JOB = Path(__file__).with_name("_warned_job.py")


@dataclasses.dataclass(frozen=True)
class Setup:
    simulated_ranks: tuple = (16, 128, 1024)
    real_ranks: tuple = (1, 4, 16)
    processes: int = 8
    rounds: int = 5
    idle_s: float = 6


TINY = Setup(simulated_ranks=(2, 4), real_ranks=(1,), processes=2, rounds=1, idle_s=0.5)


class Counted:
    """A connection that keeps its requests, to be counted once the clock has stopped."""

    def __init__(self, store):
        self._requests = []
        for name in ("add", "append", "check", "compare_set", "delete_key", "get", "set", "set_timeout"):
            setattr(self, name, functools.partial(self._call, getattr(store, name)))

    def _call(self, method, *args):
        result = method(*args)
        self._requests.append((*args, result))
        return result

    @property
    def counts(self):
        parts = [part for request in self._requests for part in request if isinstance(part, str | bytes)]
        return collections.Counter(requests=len(self._requests), bytes=sum(map(len, parts)))


class Rank:
    def __init__(self, number, size, store):
        from preempt._ranks.agreement import Inbox, Notify
        from preempt._ranks.event_log import EventLog
        from preempt._ranks.gate import Gate
        from preempt._ranks.heartbeat import HeartbeatWatch
        from preempt._ranks.peers import StorePeers

        self.stores = Counted(store.clone()), Counted(store.clone())
        self.gate, self.event_log = Gate(), EventLog(*self.stores, number, size, lambda _: None)
        self.inbox, self.peers = Inbox(self.gate), StorePeers(self.event_log, "main")
        self.liveness = HeartbeatWatch(self.event_log, self.peers, self.gate, 60, time.monotonic)
        self.agreement = Notify(
            self.gate, self.inbox, self.event_log, self.peers, lambda _: None, lambda: 60.0
        )
        self.agreed_at = self.stopped_at = None
        on_target = self.event_log._handlers["target"]

        def note_time(*args):
            on_target(*args)
            self.agreed_at = time.time()
            self.agreed.set()

        self.event_log._handlers["target"], self.agreed = note_time, threading.Event()
        self.liveness.introduce()

    def hold(self, notice):
        """Give this rank a notice, and return the call that tells its thread."""
        wake, self.inbox._on_put = self.inbox._on_put, lambda: None
        self.inbox.put(notice)
        self.inbox._on_put = wake
        return wake

    def come_to_the_safe_point(self):
        assert self.agreed.wait(60)
        self.agreed.clear()
        self.gate.steps += 1
        assert self.agreement.verdict("the safe point", None).what == "stop"
        self.stopped_at = time.time()


def host_ranks(numbers, size, setup, port, together, results):
    from torch.distributed import TCPStore

    from preempt._base.notice import Cause, Notice

    store = TCPStore("127.0.0.1", port, timeout=datetime.timedelta(seconds=120))
    ranks = [Rank(number, size, store) for number in numbers]

    def traffic():
        return sum((each.counts for rank in ranks for each in rank.stores), collections.Counter())

    together.wait(120)
    for rank in ranks:
        rank.liveness.start()
        rank.event_log.start()
    together.wait(120)
    before, end = traffic(), time.monotonic() + setup.idle_s
    while time.monotonic() < end:
        assert not any(rank.liveness.check() for rank in ranks)
        time.sleep(0.1)
    together.wait(120)
    results.put(("idle", traffic() - before))
    for who in ["one", "all"] * setup.rounds:
        threads = [threading.Thread(target=rank.come_to_the_safe_point) for rank in ranks]
        for thread in threads:
            thread.start()
        # A notice that came after its round had ended would open another, and spoil the next figure.
        told = [rank for rank in ranks if who == "all" or rank.event_log.rank == size - 1]
        wakes = [rank.hold(Notice(Cause.WARNING, "stop")) for rank in told]
        before, ready = traffic(), time.time()
        together.wait(120)
        began = time.time()
        for wake in wakes:
            wake()
        for thread in threads:
            thread.join(120)
        together.wait(120)
        assert min(rank.agreed_at for rank in ranks) > ready and not any(r.agreement.busy for r in ranks)
        times = began, max(rank.agreed_at for rank in ranks), max(rank.stopped_at for rank in ranks)
        results.put((who, (times, traffic() - before)))
    together.wait(120)
    results.close()
    results.join_thread()
    os._exit(0)


def measure(size, setup):
    from torch.distributed import TCPStore

    context, port = multiprocessing.get_context("forkserver"), free_port()
    context.set_forkserver_preload(["torch.distributed"])
    server = TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False)
    together, results = context.Barrier(setup.processes), context.Queue()
    hosts = [
        context.Process(
            target=host_ranks,
            args=(range(n, size, setup.processes), size, setup, port, together, results),
            daemon=True,
        )
        for n in range(setup.processes)
    ]
    for host in hosts:
        host.start()
    found = collections.defaultdict(list)
    for _ in range(setup.processes * (1 + 2 * setup.rounds)):
        kind, value = results.get(timeout=300)
        found[kind].append(value)
    for host in hosts:
        host.join(60)
    del server
    figures = {"idle": sum(found["idle"], collections.Counter())["requests"] / size / setup.idle_s}
    for who in ("one", "all"):
        rounds = sorted(found[who], key=lambda each: each[0][0])
        spans = []
        for first in range(0, len(rounds), setup.processes):
            began, agreed, stopped = zip(
                *(times for times, _ in rounds[first : first + setup.processes]), strict=True
            )
            spans.append((max(agreed) - min(began), max(stopped) - min(began)))
        total = sum((counts for _, counts in rounds), collections.Counter())
        figures[who] = [
            *map(statistics.median, zip(*spans, strict=True)),
            total["requests"] / size / setup.rounds,
            total["bytes"] / size / setup.rounds,
        ]
    return figures


def slurm_calls(size):
    """The commands that a job of real ranks runs, from its start through one requeue to its end."""
    with tempfile.TemporaryDirectory() as folder, slurm.Cluster(folder) as cluster:
        env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        job = cluster.sbatch('srun python "$@"\n', WARNED_JOB, options=[f"--ntasks={size}"], env=env)
        assert (job.wait(600), job.restarts) == ("COMPLETED", 1), job.output
        return len(cluster.calls())


def main():
    tiny = parser(__doc__).parse_args().tiny
    os.environ.update(RES_OPTIONS="timeout:1 attempts:1", TORCH_CPP_LOG_LEVEL="ERROR")
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    report, setup, smallest = Report(tiny), TINY if tiny else Setup(), None
    for size in setup.simulated_ranks:
        figures = measure(size, setup)
        smallest = smallest or figures
        report.row(f"{size} ranks, idle: requests a rank a second", f"{figures['idle']:.2f}")
        for who in ("one", "all"):
            agreed_s, stopped_s, requests, size_bytes = figures[who]
            linear = requests <= 1.25 * smallest[who][2] and size_bytes <= 1.25 * smallest[who][3]
            label = f"{size} ranks, notice on {who}:"
            report.row(f"{label} step agreed", f"{agreed_s * 1000:.0f} ms", agreed_s <= 0.5, "500 ms")
            report.row(f"{label} all have met there", f"{stopped_s * 1000:.0f} ms")
            report.row(f"{label} traffic a rank", f"{requests:.1f}, {size_bytes:.0f} B", linear, "no growth")
    if reason := slurm.unavailable():
        report.row("Slurm's calls", "not counted", False, reason)
    else:
        for size in setup.real_ranks:
            calls = slurm_calls(size)
            report.row(f"{size} real ranks: calls to Slurm in two attempts", calls, calls <= 6, "at most 6")
    report.exit()


if __name__ == "__main__":
    main()
