"""Runs one combined trial: a single job, or all the links of a chain, and the jobs that they submit."""

from pathlib import Path

from benchmarks.chaos import oracle
from benchmarks.chaos.combined import oracle as combined_oracle
from benchmarks.chaos.combined import scripts
from benchmarks.chaos.combined.injector import CombinedInjector
from benchmarks.chaos.trial import JOB, Trial, results, undisturbed
from preempt._run import record
from tests.support.processes import free_port, warm_tasks

_SPARE_LINKS = 3
"""One to finish the training, and two that find it finished."""
_CHILD = {"flavour": "plain", "size": 1, "workers": 0}


class CombinedTrial(Trial):
    """It submits only once, since the runs are in their default folders, which a new job would not find."""

    def _make_injector(self):
        return CombinedInjector(self.plan, self.folder, self.disk)

    def run(self):
        self.complete()

    def _run_to_the_end(self, cluster):
        self.injector.cluster = cluster
        job = self._submit(cluster)

        def has_ended():
            if self.injector.controller_is_paused:
                return False
            if self.attempts and "stall" in self.attempts[-1].names and self.injector.job.state != "RUNNING":
                self.disk.heal()  # A process that waits for the disk cannot be killed.
            return job.look()[0]

        with self._telling(0, self._output):
            state = self._serve_until(has_ended, 1)
            self.injector.heal()
            self.injector.release_children()
            for fold in range(self.plan["folds"]):
                self.injector.note_saves(fold)
            combined_oracle.name_the_endings(self.plan, self.injector.starts, state)
            breaches = []
            for check in (self._check_the_parent, self._check_the_children, self._check_what_is_left):
                try:
                    check(cluster)
                except AssertionError as breach:  # A breach of the parent's must not hide one of a child's.
                    breaches.append(str(breach))
            assert not breaches, "\n".join(breaches)

    def _most_attempts(self):
        return (len(self.plan["attempts"]) + _SPARE_LINKS) * (self.plan["folds"] + 1)

    def _submit(self, cluster):
        """Returns the job, which stands for all the links of a chain."""
        plan, links = self.plan, len(self.plan["attempts"]) + _SPARE_LINKS
        for child in (strikes[0]["child"] for strikes in plan["attempts"] if "child" in strikes[0]):
            script = scripts.child(child | {"port": free_port()}, self.folder)
            (self.folder / f"child-{child['fold']}.sbatch").write_text(script)
        (script := self.folder / "parent.sbatch").write_text(scripts.parent(plan))
        options = [
            *self._sbatch_options(),
            *("--job-name=parent", "--output=parent.out", f"--exclude={scripts.CHILD_NODE}"),
            "--requeue" if plan["requeue"] else "--no-requeue",
            *[f"--array=1-{links}%1"] * (plan["chain"] == "array"),
            *["--dependency=singleton"] * (plan["chain"] == "singleton"),
        ]
        env = self._environment() | {"CHAOS_WARM_TASKS": warm_tasks(self._preload())["TESTS_WARM_TASKS"]}
        count = links if plan["chain"] == "singleton" else 1
        jobs = [cluster.sbatch(script, JOB, options=options, env=env) for _ in range(count)]
        return cluster.job(",".join(job.id for job in jobs))

    def _check_the_parent(self, cluster):
        starts = self.injector.starts
        combined_oracle.check_run_folders(self.attempts)
        combined_oracle.check_runs(self.plan, starts)
        combined_oracle.check_starts(self.plan, starts, cluster.requeues(), cluster.extra_starts())

    def _check_the_children(self, cluster):
        for fold in self._child_folds():
            files = self.folder / f"child-{fold}"
            job = cluster.job(files.with_suffix(".id").read_text())
            state = self._serve_until(lambda job=job: job.look()[0], 1)
            taken = files.with_suffix(".run")
            events = record.read(Path(taken.read_text())) if taken.exists() else []
            combined_oracle.check_child(job, state, events)

    def _child_folds(self):
        """A run that finishes before its fault is due submits no child."""
        return [int(path.stem.removeprefix("child-")) for path in sorted(self.folder.glob("child-*.id"))]

    def _check_what_is_left(self, _cluster):
        self.sandbox.close()
        found = {}
        for fold in range(self.plan["folds"]):
            runs, found[fold] = self.injector.runs_of(fold), results(self.folder, fold)
            run_dir = next((run.dir for run in runs if run.dir), None)
            assert run_dir, f"fold {fold} has never trained"
            oracle.check_checkpoints(run_dir, runs)
            oracle.check_the_end(run_dir, found[fold], undisturbed(self.plan, fold))
        for fold in self._child_folds():
            found[fold] = results(self.folder, fold)
            assert found[fold] == undisturbed(_CHILD, fold), f"the child of fold {fold} has another result"
        combined_oracle.check_results_differ(found)

    def _story(self, _first):
        for start in self.injector.starts:
            yield f"job {start.job}, restart {start.restarts}, exit codes by fold: {start.codes}"
            for run in start.runs:
                yield f"  fold {run.fold}: from step {run.saved_before}, {run.hits}, ended: {run.ended}"

    def _output(self):
        paths = sorted(self.folder.glob("*.out"))
        return "\n".join(f"{path.name}:\n{path.read_text(errors='replace')}" for path in paths)
