"""Runs one trial to its end, submitting the job again whenever it has ended unfinished."""

import contextlib
import fcntl
import json
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.chaos import oracle
from benchmarks.chaos.faults import SLURM
from benchmarks.chaos.injector import PAUSE_S, TIME_LIMIT, Injector, saved_step
from benchmarks.chaos.plan import SUPERVISED
from preempt._run import record
from tests.support import internals
from tests.support.faulty_disk import FaultyDisk
from tests.support.processes import Ranks, Sandbox, clean_env, free_port, shared_folder, warm_tasks
from tests.support.slurm import Cluster

JOB = Path(__file__).with_name("job.py")
PATIENCE_S = 120
"""For each attempt. This clock runs slower while the load is over four for each core."""
_ENDINGS = {
    (0,): "completed",
    (1,): "failed",
    (143,): "terminated",
    "COMPLETED": "completed",
    "FAILED": "failed",
}


def results(folder, fold=0):
    return [json.loads(path.read_text()) for path in sorted(folder.glob(f"result-{fold}-*.json"))]


def undisturbed(plan, fold=0):
    """What the same training ends with when it is left alone. All workers share one run of each."""
    job = {key: plan[key] for key in ("flavour", "size", "workers")} | {"fold": fold}
    with (shared_folder() / "-".join(map(str, ["undisturbed", *job.values()]))).open("a+") as known:
        fcntl.flock(known, fcntl.LOCK_EX)
        known.seek(0)
        if text := known.read():
            return json.loads(text)
        calm = {"kind": "faults", "launch": "ranks", "helpers": None, "disk": False, "options": {}}
        with tempfile.TemporaryDirectory() as folder:
            Trial(job | calm | {"features": [], "attempts": []}, folder).complete()
            json.dump(found := results(Path(folder), fold), known)
        return found


class Trial:
    """Any breach of the promise is an AssertionError."""

    def __init__(self, plan, folder):
        self.plan, self.sandbox = plan, Sandbox(folder)
        self.folder = self.sandbox.folder
        self.disk = FaultyDisk(self.folder / "disk") if plan["disk"] else None
        self.run_dir = (self.disk.backing if self.disk else self.folder) / "run"
        self.injector = self._make_injector()
        self.attempts = self.injector.attempts
        self._supervised = plan["launch"] in SUPERVISED
        (self.folder / "trial.json").write_text(json.dumps(plan))

    def _make_injector(self):
        return Injector(self.plan, self.run_dir, self.disk)

    def run(self):
        self.complete()
        oracle.check_the_end(self.run_dir, results(self.folder), undisturbed(self.plan))

    def complete(self):
        with contextlib.ExitStack() as stack:
            stack.callback(self._kill_survivors)
            stack.enter_context(self.injector)
            cluster = stack.enter_context(self._cluster()) if self.plan["launch"] in SLURM else None
            if self.disk:
                stack.enter_context(self.disk)
                self._furnish_the_disk()
            stack.callback(self.injector.heal)
            self._run_to_the_end(cluster)

    def _run_to_the_end(self, cluster):
        while not (self.attempts and self.attempts[-1].ended == "completed"):
            first = len(self.attempts)
            assert first <= len(self.plan["attempts"]), f"undisturbed, it ended {self.attempts[-1].ended}"
            self.injector.begin_a_submission()
            self._run_a_job(cluster, first) if cluster else self._run_locally(first)

    def _kill_survivors(self):
        for process in self.sandbox.survivors():
            with contextlib.suppress(psutil.Error):
                process.kill()

    def _cluster(self):
        grace_s = 60 if self.plan["kind"] == "bursts" else 30 + PAUSE_S * self.plan["pauses"]
        return Cluster(self.folder, grace_s=grace_s, kill_wait_s=30, proctrack=self.plan["proctrack"])

    def _furnish_the_disk(self):
        """Beside the run's folder it has the data, the job's own folder, and a folder in PATH."""
        for rank in range(self.plan["size"]):
            (self.disk.backing / f"data-{rank}").write_text("samples")
        for name in ("preempt-runs", "bin"):
            (self.disk.backing / name).mkdir()
        (self.folder / "preempt-runs").symlink_to(self.disk.path / "preempt-runs")
        (self.folder / "off-the-disk").mkdir()

    def _environment(self):
        return {
            "CHAOS_FOLD": self.plan.get("fold", 0),
            "CHAOS_INJECTOR": self.injector.address,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": free_port(),
            "TESTS_LAZY_GC": 1,
            "WANDB_MODE": "offline",
            "WANDB_ERROR_REPORTING": "false",
            **{f"WANDB_{name}_DIR": self.folder / "wandb" for name in ("CACHE", "CONFIG", "DATA")},
        }

    def _preload(self):
        lightning = ("preempt.integrations.lightning", "torchdata.stateful_dataloader")
        return lightning * (self.plan["flavour"] == "lightning") + ("wandb",) * (
            self.plan["helpers"] == "wandb"
        )

    def _start(self, first):
        launch, size = self.plan["launch"], self.plan["size"]
        if launch == "preempt run --restart":
            env = self._environment() | {"PATH": f"{self.folder}/disk/bin{os.pathsep}{clean_env()['PATH']}"}
            ranks = Ranks([self.sandbox.start(*launch.split(), "--", sys.executable, JOB, env=env)])
        else:
            # The trial restarts these itself, and tells them so as `preempt run --restart` would.
            env = self._environment() | internals.restart_env(self.folder, first)
            if launch == "ranks":
                return self.sandbox.ranks(JOB, size=size, env=env, preload=self._preload())
            ranks = Ranks([self.sandbox.python(JOB, env=env | {"WORLD_SIZE": size}, preload=self._preload())])
        self.injector.launcher_pid = ranks[0].pid
        return ranks

    def _run_locally(self, first):
        known_events, ranks = len(record.read(self.run_dir)), self._start(first)

        def frozen(process):
            with contextlib.suppress(psutil.Error):
                stopped = "STOP" in self.attempts[-1].names
                return stopped and psutil.Process(process.pid).status() == psutil.STATUS_STOPPED

        with self._telling(first, lambda: ranks.output):
            self._serve_until(lambda: all(each.poll() is not None or frozen(each) for each in ranks), 0.03)
            for process in filter(frozen, ranks):
                process.signal(signal.SIGKILL)  # As the requeue would.
            codes = ranks.wait()
            distinct = tuple(set(codes))
            asks_for_more = distinct == (os.EX_TEMPFAIL,) and self.plan["launch"] != "preempt run --restart"
            self._conclude(first, "again" if asks_for_more else _ENDINGS.get(distinct, f"exit {codes}"))
            if self.plan["kind"] == "bursts":
                events = record.read(self.run_dir)[known_events:]
                oracle.check_local_burst(self.run_dir, self.attempts, self._supervised, codes, events)

    def _sbatch_options(self):
        return [
            *(f"--nodes={self.plan['size']}", "--ntasks-per-node=1", "--open-mode=append"),
            *(f"--partition={self.plan['partition']}", f"--time={TIME_LIMIT}"),
        ]

    def _run_a_job(self, cluster, first):
        plan, asked = self.plan, len(cluster.requeues())
        job = self.injector.job = cluster.sbatch(
            f'PATH="$PWD/disk/bin:$PATH"\nsrun {"preempt run -- " * self._supervised}python "$@"\n',
            JOB,
            options=self._sbatch_options(),
            env=self._environment() | ({} if plan["cold"] else warm_tasks(self._preload())),
        )

        def has_ended():
            if self.injector.controller_is_paused:
                return False
            state, restarts = job.look()
            if first + restarts >= len(self.attempts):
                self.injector.heal()  # A process that waits for the disk cannot be killed.
            return state

        with self._telling(first, lambda: job.output):
            state = self._serve_until(has_ended, 1)
            self.injector.attempt(first + job.restarts)
            self._conclude(first, _ENDINGS.get(state, state))
            oracle.check_requeues(self.attempts[first:], len(cluster.requeues()) - asked)
            if plan["kind"] == "bursts":
                oracle.check_slurm_bursts(
                    self.run_dir, self.attempts[first:], self._supervised, plan["size"], state
                )

    def _most_attempts(self):
        return len(self.plan["attempts"]) + 2

    def _serve_until(self, condition, every_s):
        attempts, waited_s, cores = None, 0, len(os.sched_getaffinity(0))
        while not (value := condition()):
            if attempts != len(self.attempts):
                attempts, waited_s = len(self.attempts), 0
            assert waited_s < PATIENCE_S, "a hang"
            assert attempts <= self._most_attempts(), "it comes back for no reason"
            began = time.monotonic()
            self.injector.serve(every_s)
            waited_s += (time.monotonic() - began) / max(1, os.getloadavg()[0] / cores / 4)
        return value

    def _conclude(self, first, ended):
        """Note how a submission has ended, and check what holds for every launch."""
        for attempt in self.attempts[first:]:
            attempt.ended = "again"
        self.attempts[-1].ended, self.attempts[-1].saved_after = ended, saved_step(self.run_dir)
        self.injector.heal()
        self.sandbox.close()
        oracle.check_checkpoints(self.run_dir, self.attempts)
        if self.plan["kind"] == "faults":
            for number in range(first, len(self.attempts)):
                oracle.check_single_fault(self.attempts[: number + 1])

    def _story(self, first):
        for number, each in enumerate(self.attempts[first:], first):
            yield f"attempt {number}: from step {each.saved_before}, {each.hits}, ended: {each.ended}"

    @contextlib.contextmanager
    def _telling(self, first, output):
        """Add a submission's story to a breach."""
        try:
            yield
        except AssertionError as breach:
            story = list(self._story(first))
            self.injector.heal()
            raise AssertionError("\n".join([str(breach), *story, output()])) from None
