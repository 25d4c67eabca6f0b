"""The start of an attempt: the ranks meet, pick the run's folder, and load its newest checkpoint.

The ranks meet as the guard is entered if the process group is up by then, and otherwise in `resume`. A script
need not call `guard.resume()`. Its first step, batch or save then resumes with no objects.

Slurm may start a job again that has finished training already, for example if it was preempted during its
evaluation. Such a job loads its final checkpoint and trains no more. If that checkpoint is lost, the run
counts as interrupted, and the missing steps are trained again.
"""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from preempt._base.log import listed, log
from preempt._checkpoint.disk.manifest import FINAL
from preempt._checkpoint.manager import Restored
from preempt._checkpoint.tracking.tracked import Tracked
from preempt._data.ddp import fix_buckets
from preempt._data.loops.progress import Progress
from preempt._job.state import identity
from preempt._job.state.start import Start
from preempt._run import finished_marker, record
from preempt._run.folder import RunFolder
from preempt._script.script import Script
from preempt._torch import rank_device
from preempt._training.coordinator import RankCoordinator, first_true_of_each
from preempt._training.failures import FailureHandler
from preempt._training.fingerprinting import TrainerSetup
from preempt._training.phases import Finished, Phase, Resumed
from preempt._training.reporting import OutcomeReporter
from preempt._training.run_claim import RunClaim
from preempt._training.saver import INDEPENDENT_RANKS_KEY, Saver
from preempt._training.state import AttemptState
from preempt.errors import CheckpointError, PreemptError
from preempt.signals._stops import describe_owners

_UNTRACKED_OPTIMIZERS_KEY = "untracked_optimizers"
"""Checkpoints of release 0.2 have this key beside the state of the loops."""


class Resumer:
    """Brings an attempt from the phase ENTERED to RUNNING. Every rank calls it, on its training thread."""

    def __init__(
        self,
        state: AttemptState,
        folder: RunFolder,
        script: Script,
        loops: Progress,
        coordinator: RankCoordinator,
        reporter: OutcomeReporter,
        saver: Saver,
        failures: FailureHandler,
        claim: RunClaim,
        cleanup: contextlib.ExitStack,
    ) -> None:
        """`cleanup` is closed when the guard closes."""
        self._state = state
        self._folder = folder
        self._script = script
        self._loops = loops
        self._coordinator = coordinator
        self._reporter = reporter
        self._saver = saver
        self._failures = failures
        self._claim = claim
        self._cleanup = cleanup
        self.framework_state: Callable[[], dict[str, Any]] | None = None
        """Returns the model and optimizers that an adapter saves in its framework's own files."""
        self._said_finished_early = False
        """Whether the script was told that the run is finished, before we had looked at the checkpoints."""
        self._lost_final_step = 0
        """The step at which this job had finished, if the checkpoint of that step is lost."""
        self._untracked_optimizers: list[dict[str, Any]] = []
        """What the loaded checkpoint says about optimizers whose state it lacks."""

    # The ranks meet.

    def join_ranks(self) -> None:
        """Collective: let the ranks meet and open the run's folder, unless they have done so already."""
        state = self._state
        if state.phase is not Phase.ENTERED:
            return
        self._coordinator.join(self._folder)
        self._announce_run()
        if state.rank == 0 and state.is_managed:
            log.info("signals: %s; run folder: %s", describe_owners(state.config.signal), self._folder.path())

    def _announce_run(self) -> None:
        """Tell the supervisor, and the job's other trainings, which run this attempt is working on."""
        self._reporter.tell_supervisor()
        can_be_started_again = identity.job_folder(self._state.job) is not None
        holds_the_folder = self._folder.held is not None
        if holds_the_folder and self._state.is_managed and can_be_started_again:
            self._cleanup.enter_context(self._reporter.listed_in_journal())

    # The resume.

    def ensure_resumed(self) -> None:
        """Resume with no objects, unless the script has resumed. This is collective the first time."""
        if not self._state.has_seen(Resumed):
            self.resume(None)

    def resume(
        self,
        objects: Mapping[str, object] | None,
        framework_state: Callable[[], dict[str, Any]] | None = None,
        setup: TrainerSetup | None = None,
    ) -> Restored | None:
        """Collective: track `objects`, load the newest checkpoint into them, and return it if there is one.

        `objects` is None if the script has not called `guard.resume()`. Only adapters give a `setup`.
        """
        state = self._state
        if state.has_seen(Resumed):
            raise PreemptError(
                "the guard has resumed already, and cannot load a checkpoint again. guard.resume() comes "
                "once, with all the objects, before the first step, batch or save."
            )
        by_adapter = setup is not None
        tracked = self._script.track(objects, by_adapter=by_adapter)
        self.framework_state = framework_state
        rank_device.choose(tracked.tensors())
        with self._failures.waiting_for_ranks():
            state.raise_if_failed()
            self.join_ranks()
            self._choose_run(tracked.objects() if objects else objects, setup)
            self._coordinator.warm_up_default_group()

            self._loops.before_load(tracked.objects().values())
            loading_since = time.monotonic()
            restored = self._saver.load_newest(tracked, self._loops.state_dict)
            self._check_checkpoint(restored, script_has_called_resume=objects is not None)
            self._claim.on_restore(restored)

            self._restore_loops(tracked, restored)
            is_finished = self._continue_from(restored, loading_since)
            self._begin_running(is_finished=is_finished, by_adapter=by_adapter)
        for observer in state.observers:
            observer.on_resumed()
        return restored

    def _choose_run(self, objects: Mapping[str, object] | None, setup: TrainerSetup | None) -> None:
        """Collective: pick the run by the fingerprint. Until now its folder may have been a guess."""
        was_a_guess = self._folder.agreed is None
        self._claim.choose_run(objects, setup)
        if was_a_guess:
            self._announce_run()

    def fix_buckets(self, objects: Iterable[object]) -> None:
        """Make each DDP model among `objects` sum its gradients in the same order in every attempt."""
        if self._state.config.exact:
            fix_buckets(objects)

    def _restore_loops(self, tracked: Tracked, restored: Restored | None) -> None:
        """Prepare the guard's loops, and give them the position that the checkpoint holds."""
        objects = list(tracked.objects().values())
        self.fix_buckets(objects)
        self._loops.begin(objects)
        if restored is not None:
            is_resized = restored.world_size != self._coordinator.save_peers.size
            self._loops.load_state_dict(restored.private, resized=is_resized)

    def _continue_from(self, restored: Restored | None, loading_since: float) -> bool:
        """Set the step count and record the resume. Return whether this job had finished already."""
        state = self._state
        run = self._folder.info()
        # A final checkpoint stands in for the marker if the last attempt was killed between the two.
        is_finished = run.finished_at is not None or self._is_final_of_last_attempt(restored)
        step = self._saver.continue_from(restored, self._step_in_the_record(), is_finished=is_finished)
        if run.pace is not None:
            state.pace.load(run.pace)
        name = restored.path.name if restored else None
        self._folder.record("resume", step=step, checkpoint=name, seconds=time.monotonic() - loading_since)
        if state.rank != 0:
            return is_finished

        if is_finished:
            log.info("this job finished at step %d and was started again; nothing is left to do", step)
            self._saver.mark_finished(step)  # Otherwise a later training of this start could take the run.
        else:
            finished_marker.remove(Path(run.dir))
            if restored is not None:
                log.info("resumed at step %d from %s", restored.step, restored.path)
        return is_finished

    def _step_in_the_record(self) -> int:
        """Return the step that the run is known to have reached, even if no checkpoint of ours holds it."""
        if self._state.is_independent:
            return 0  # The record has only the steps of rank 0.
        run = self._folder.info()
        finished_at = run.finished_at or 0
        if self._saver.tracked.items:
            return finished_at
        return max(finished_at, run.self_saved_step)

    def _begin_running(self, *, is_finished: bool, by_adapter: bool) -> None:
        """Start to restore the script's variables, and enter the phase RUNNING, or else FINISHED."""
        state = self._state
        self._cleanup.callback(self._saver.close)
        self._script.begin(self._saver.load_again, finished=is_finished)
        if not by_adapter:  # An adapter knows by itself when its framework is back where it had stopped.
            self._loops.end_of_resume()
        state.post_or_raise(Resumed())
        self._reporter.tell_supervisor()
        if is_finished and state.phase is not Phase.FINISHED:
            state.post_or_raise(Finished())

    # Checks of the checkpoint.

    def _check_checkpoint(self, restored: Restored | None, *, script_has_called_resume: bool) -> None:
        """Collective: raise if training cannot go on from what was loaded, or from the lack of it."""
        if restored is None:
            self._refuse_vanished_checkpoints()
            self._untracked_optimizers = []
        else:
            self._refuse_another_world_size(restored)
            self._untracked_optimizers = restored.private.get(_UNTRACKED_OPTIMIZERS_KEY, [])
            if self._saver.has_checkpoint_hooks and not script_has_called_resume:
                raise PreemptError(
                    f"{restored.path} holds this run's earlier work, which nothing has loaded. "
                    "Call guard.resume() first, and load your files from the folder that it returns."
                )
        self._check_final_checkpoint(restored)

    def _refuse_another_world_size(self, restored: Restored) -> None:
        """Each independent rank has saved its position in its own shard, which depends on the world size."""
        size = self._state.size
        saved_size = restored.info.get(INDEPENDENT_RANKS_KEY, size)
        if saved_size != size:
            raise CheckpointError(
                f"{self._folder.info().dir} holds the checkpoints of {saved_size} independent ranks, and "
                f"this job has {size}, so its ranks would get different shards of the data. Run it with "
                f"{saved_size}, or start a new run in another dir."
            )

    def _refuse_vanished_checkpoints(self) -> None:
        """No checkpoint was found. Raise or warn if the record says that there should be one."""
        state = self._state
        run = self._folder.info()
        if state.is_independent and state.rank != 0:
            return  # The record has only the saves of rank 0.
        expects_a_checkpoint = run.last_save is not None and run.finished_at is None
        if not expects_a_checkpoint or _is_training_again(Path(run.dir)):
            return
        problem = f"step {run.last_save} was saved in {run.dir}, but no checkpoint is there now"
        if run.last_save_is_ours:
            raise CheckpointError(
                f"{problem}, and this job would train from zero again. See that its script removes no "
                "step-* folder when it starts. To start over, submit a new job."
            )
        if self._coordinator.save_peers.rank == 0:
            log.warning("%s, so training starts from zero", problem)

    def refuse_dropped_optimizers(self) -> None:
        """At the first step: raise if the checkpoint lacks an optimizer that the script needs.

        Release 0.2 did not save an optimizer that was not given to `resume()`, and only noted its name.
        """
        names = [note["name"] for note in self._untracked_optimizers if note["lasting"]]
        script_may_restore_them = self._saver.has_checkpoint_hooks or self._state.config.track != "all"
        if names and not script_may_restore_them:
            raise CheckpointError(
                f"{self._saver.saved_work.checkpoint} lacks the work of {listed(names)}, which was not given "
                "to resume() when it was saved. Start a new run in another dir. If the script restores that "
                "work by itself, set track='named'."
            )

    # A finished job that is started again.

    def is_finished(self) -> bool:
        """Whether this job has finished training. Before the resume, only the run's marker can tell."""
        if self._state.has_seen(Resumed):
            return self._state.has_seen(Finished)
        is_marked = self._folder.info().finished_at is not None
        if is_marked:
            self._said_finished_early = True
        return is_marked

    def _check_final_checkpoint(self, restored: Restored | None) -> None:
        """Collective: take back the finished mark, unless every rank has loaded the final checkpoint."""
        run = self._folder.info()
        if run.finished_at is None:
            return
        # A script that has asked `guard.finished` already, and gives us nothing to load, has its own files.
        has_own_files = self._said_finished_early and not self._saver.tracked.items
        lacks_result = not self._is_the_final_checkpoint(restored)
        any_lacks_result, any_has_own_files = self._coordinator.exchange(
            "the final checkpoint", [lacks_result, has_own_files], first_true_of_each
        )
        if any_has_own_files or not any_lacks_result:
            return

        # The run now goes on like any other that has been interrupted.
        self._folder.adopt(dataclasses.replace(run, finished_at=None))
        self._folder.record("final_lost", step=run.finished_at)
        if self._state.rank == 0:
            log.warning(
                "this job finished at step %d, but its final checkpoint is missing or damaged, so it trains "
                "the steps since its newest checkpoint again",
                run.finished_at,
            )
        if not self._state.is_independent:  # The marker has only the step of rank 0.
            self._lost_final_step = run.finished_at

    def _is_the_final_checkpoint(self, restored: Restored | None) -> bool:
        """For a run that this job has marked as finished: whether it finished with `restored`."""
        if restored is None or FINAL not in restored.info:
            return False
        if self._state.is_independent:  # The marker has only the step of rank 0.
            return self._was_written_by_this_job(restored.info[FINAL])
        return restored.step == self._folder.info().finished_at

    def _is_final_of_last_attempt(self, restored: Restored | None) -> bool:
        """Whether `restored` is a final checkpoint that this job wrote in the attempt before this one."""
        if restored is None:
            return False
        final = restored.info.get(FINAL, {})
        is_of_last_attempt = final.get("attempt") == self._folder.info().attempt - 1
        return is_of_last_attempt and self._was_written_by_this_job(final)

    def _was_written_by_this_job(self, final: Mapping[str, Any]) -> bool:
        """`final` is the note that the manifest of a final checkpoint has."""
        return self._saver.job_start.follows(Start(**final["start"]))

    def refuse_skipped_training(self) -> None:
        """At the end: raise if the script has skipped training for a finished mark that we took back."""
        steps = self._state.gate.steps
        has_trained = steps != self._saver.saved_work.first_step
        if has_trained or not self._said_finished_early:
            return
        if steps < self._lost_final_step:
            error = CheckpointError(
                "guard.finished was true before guard.resume(), and the script has not trained. But the "
                f"checkpoint of step {self._lost_final_step} is lost, so its weights are those of step "
                f"{steps}. To train the missing steps, {self._folder.how_to_resume()}."
            )
            self._state.remember_fatal_error(error)
            raise error


def _is_training_again(folder: Path) -> bool:
    """Whether an earlier attempt has found the final checkpoint lost, and nothing has been saved since."""
    events = [entry["event"] for entry in record.read(folder) if entry["event"] in ("save", "final_lost")]
    return events[-1:] == ["final_lost"]
