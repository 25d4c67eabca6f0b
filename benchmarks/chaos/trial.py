"""Runs one trial to its end, and checks every attempt. Any breach of the promise is an AssertionError."""

import functools
import itertools
import json
import signal
import tempfile
from pathlib import Path

import psutil

from benchmarks.chaos.plan import ATTEMPTS
from preempt._context import RunContext
from preempt._run import record
from tests.support.processes import Ranks, Sandbox, free_port, wait_for
from tests.support.slurm import Cluster

JOB = Path(__file__).with_name("job.py")
PRELOADS = {"plain": (), "lightning": ("preempt.integrations.lightning", "torchdata.stateful_dataloader")}
CODES = {"USR2": 75, "TERM": 143, "INT": 130, "KILL": 75, "STOP": 75}
PATIENCE_S = 120


def restart_env(root, restarts):
    """What `preempt run --restart` gives a command that it has run `restarts` times before."""
    return RunContext(str(root), restarts).to_env()


def results(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("result-*.json"))]


@functools.cache
def undisturbed(flavour, size, workers):
    plan = {"flavour": flavour, "size": size, "workers": workers}
    with tempfile.TemporaryDirectory() as folder:
        trial = Trial({**plan, "supervised": False, "options": {}, "attempts": []}, folder)
        ranks = trial.sandbox.ranks(JOB, size=size, env={"CHAOS_ATTEMPT": 0}, preload=trial.preload)
        assert ranks.wait(PATIENCE_S) == [0] * size, ranks.output
        return results(trial.folder)


class Trial:
    def __init__(self, plan, folder):
        self.plan, self.sandbox = plan, Sandbox(folder)
        self.folder, self.run_dir = self.sandbox.folder, self.sandbox.folder / "run"
        self.preload = PRELOADS[plan["flavour"]]
        (self.folder / "trial.json").write_text(json.dumps(plan))

    def hits(self, attempt):
        """The (phase, signal, ranks) that were really fired."""
        path = self.folder / f"hits-{attempt}.log"
        lines = [line.split() for line in path.read_text().splitlines()] if path.exists() else []
        return [(phase, name, set(map(int, ranks))) for phase, name, *ranks in lines]

    def all_hits(self):
        return [hits for attempt in range(ATTEMPTS) if (hits := self.hits(attempt))]

    def run_locally(self):
        for attempt in range(ATTEMPTS + 1):
            env = {"CHAOS_ATTEMPT": attempt, **restart_env(self.folder, attempt)}
            size = self.plan["size"]
            if self.plan["supervised"]:
                env |= {"WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
                ranks = Ranks([self.sandbox.python(JOB, env=env, preload=self.preload)])
            else:
                ranks = self.sandbox.ranks(JOB, size=size, env=env, preload=self.preload)
            before = len(record.read(self.run_dir))
            codes = self._wait(ranks)
            self.sandbox.close()
            self._check_attempt(attempt, codes, ranks.output, record.read(self.run_dir)[before:])
            if not any(codes):
                break
        assert not any(codes), f"an undisturbed attempt ended with {codes}"
        self._check_the_end()

    def _wait(self, ranks):
        def frozen(process):
            try:
                return psutil.Process(process.pid).status() == psutil.STATUS_STOPPED
            except psutil.Error:
                return False

        wait_for(
            lambda: all(p.poll() is not None or frozen(p) for p in ranks),
            lambda: f"a hang:\n{ranks.output}",
            PATIENCE_S,
        )
        for process in filter(frozen, ranks):
            process.signal(signal.SIGKILL)  # As the requeue would.
        return ranks.wait()

    def _has_a_damaged_checkpoint(self):
        """A resume keeps one under this name."""
        return any(self.run_dir.glob("step-*.damaged*"))

    def _gave_up_for_lack_of_progress(self):
        """Three attempts in a row have saved no new step, and so the last has failed the job."""
        ends = [event for event in record.read(self.run_dir) if event["event"] == "end"][-3:]
        if len(ends) < 3 or any(end["progressed"] for end in ends):
            return False
        raised = ends[-1]["outcome"] == "failed" and ends[-1]["cause"] in (None, "terminated")
        return ends[-1]["code"] == 1 and not raised

    def _check_attempt(self, attempt, codes, output, events):
        hits = self.hits(attempt)
        story = f"attempt {attempt}: {hits} ended with {codes}\n{output}"
        names = {name for _, name, _ in hits}
        ends = [event for event in events if event["event"] == "end"]
        finished = (self.run_dir / "finished.json").exists()
        deadly = names & {"KILL", "STOP"}
        assert len(ends) <= 1 or deadly, f"it ended twice; {story}"
        assert not self._has_a_damaged_checkpoint(), f"a corrupt checkpoint; {story}"
        assert finished or 0 not in codes, f"an unfinished job looks finished; {story}"
        allowed = {CODES[name] for name in names - {"USR1"}} | ({0} if finished else set())
        if self._gave_up_for_lack_of_progress() or (finished and deadly):
            allowed.add(1)
        if deadly:
            allowed |= {-signal.SIGKILL, 1} if self.plan["supervised"] and not ends else {-signal.SIGKILL}
        if names and (ends or any(phase == "imports" for phase, _, _ in hits)):
            # Outside the guard's block, a signal is the process's own affair again.
            late = {-signal.Signals[f"SIG{name}"] for name in names}
            allowed |= late | ({1} if late and self.plan["supervised"] else set())
        assert set(codes) <= allowed, f"a wrong exit code; {story}"
        if ends and not deadly and ends[0]["outcome"] != "aborted":
            assert ends[0]["outcome"] in ("stopped", "finished"), f"no clean stop; {story}"
            assert {code for code in codes if code >= 0} <= {ends[0]["code"]} or finished, (
                f"ranks differ; {story}"
            )
            assert ends[0]["saved_step"] == ends[0]["step"], f"work was lost; {story}"

    def run_on_slurm(self):
        line = f"srun {'preempt run -- ' * self.plan['supervised']}python {JOB}\n"
        attempt = 0
        with Cluster(self.folder, grace_s=60, kill_wait_s=30) as cluster:
            while True:
                env = {"CHAOS_ATTEMPT": attempt, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
                options = [f"--nodes={self.plan['size']}", "--ntasks-per-node=1", "--open-mode=append"]
                asked = len(cluster.requeues())
                job = cluster.sbatch(line, options=options, env=env)
                state, restarts = job.wait(PATIENCE_S * ATTEMPTS), job.restarts
                self.sandbox.close()
                self._check_job(
                    job, state, range(attempt, attempt + restarts + 1), len(cluster.requeues()) - asked
                )
                attempt += restarts + 1
                if state == "COMPLETED":
                    break
                assert attempt <= ATTEMPTS, f"an undisturbed attempt ended {state}:\n{job.output}"
        self._check_the_end()

    def _check_job(self, job, state, attempts, requeues):
        names = [{name for _, name, _ in self.hits(attempt)} for attempt in attempts]
        story = f"attempts {list(map(self.hits, attempts))} ended {state}\n{job.output}"
        finished = (self.run_dir / "finished.json").exists()
        assert not self._has_a_damaged_checkpoint(), f"a corrupt checkpoint; {story}"
        assert finished or state != "COMPLETED", f"an unfinished job looks finished; {story}"
        assert all(each & {"USR2", "KILL", "preempt"} for each in names[:-1]), f"a wrong requeue; {story}"
        # A killed rank may have had its scontrol under way, and a scancel makes one that does nothing.
        spare = sum(bool(each & {"KILL", "scancel"}) for each in names)
        assert requeues <= len(attempts) - 1 + spare, f"a double requeue; {story}"
        if state != "COMPLETED" and not finished:
            killed = set().union(*(ranks for _, name, ranks in self.hits(attempts[-1]) if name == "KILL"))
            for_good = names[-1] & {"TERM", "INT", "scancel"} or len(killed) == self.plan["size"]
            # A scancel may also find the job in the queue, just after its requeue.
            assert for_good or state == "CANCELLED" or self._gave_up_for_lack_of_progress(), (
                f"the job was lost; {story}"
            )
        assert state != "CANCELLED" or any("scancel" in each for each in names), story

    def _check_the_end(self):
        events = [event for event in record.read(self.run_dir) if event["event"] in ("save", "resume")]
        for earlier, later in itertools.pairwise(events):
            assert later["step"] >= earlier["step"], (
                f"a checkpoint was lost: {earlier} is followed by {later}"
            )
        got = results(self.folder)
        wanted = undisturbed(self.plan["flavour"], self.plan["size"], self.plan["workers"])
        assert len(got) == len(wanted), "a rank left no result"
        differing = {
            key for mine, calm in zip(got, wanted, strict=True) for key in calm if mine[key] != calm[key]
        }
        assert not differing, f"the final {sorted(differing)} differ from an undisturbed run's"
