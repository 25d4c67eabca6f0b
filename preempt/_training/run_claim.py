"""Sees that a training goes on only from its own checkpoint.

A folder may hold the run of another training, for example when a script trains several models, or when the
user has changed the script and kept its `dir`. Loading that would give wrong results with no error.

So at `resume()`, rank 0 takes the training's fingerprint, and `RunFolder` picks the run by that. Some parts
of the fingerprint are known only later: data that the script loads below `resume()`, a trainer's optimizers,
and the number of epochs. The run has been picked by then, so we raise an error if one of these differs. All
checks are over at the first step, before anything is saved. We then store the fingerprint in `run.json`.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from preempt._base.launch_context import SEEDS_ENV
from preempt._base.log import listed, log
from preempt._checkpoint.disk.manifest import FINAL
from preempt._checkpoint.manager import Restored
from preempt._job.state import chain, identity
from preempt._job.state.start import Start
from preempt._run import finished_marker, refusals
from preempt._run.fingerprint import Fingerprint, as_stored
from preempt._run.folder import RunFolder
from preempt._run.run import RunInfo
from preempt._run.run_dir import IDENTITY
from preempt._script.identity import settings
from preempt._script.identity.data_summary import TrainingData
from preempt._script.script import Script
from preempt._training import fingerprinting
from preempt._training.coordinator import RankCoordinator
from preempt._training.fingerprinting import TrainerSetup
from preempt._training.new_settings import NewSettings
from preempt._training.state import AttemptState
from preempt.errors import PreemptError


class RunClaim:
    """Compares this training with the one that has last trained in the run's folder.

    Every rank calls all of the public methods, on its training thread, but only rank 0 does the comparing.
    Only `choose_run` is collective.
    """

    def __init__(
        self, state: AttemptState, folder: RunFolder, coordinator: RankCoordinator, script: Script
    ) -> None:
        self._config = state.config
        self._job = state.job
        self._job_start = identity.this_start(state.job)
        self._folder = folder
        self._coordinator = coordinator
        self._allows_changes = state.config.on_change == "continue"

        # What the run's folder says. The first two are filled in on rank 0 only.
        self._earlier = Fingerprint()
        """The fingerprint of the training that has last trained in the run."""
        self._earlier_start = self._job_start
        """The start of a job in which it did so."""
        self._earlier_settings: Mapping[str, Any] = {}
        self._has_loaded = False
        """Whether a checkpoint was loaded."""
        self._has_loaded_a_final_checkpoint = False

        # What we have learned about this training so far.
        self._current = Fingerprint()
        """Its fingerprint, on rank 0."""
        self._setup: TrainerSetup | None = None
        self._has_objects = False
        """Whether `resume()` was given anything to track."""
        self._data = TrainingData()
        self._new_settings = NewSettings({})
        self._length: dict[str, int] = {}
        """How long the script wants to train, such as `{"until_step": 1000}`. It has at most one entry."""
        self._starts_at_a_later_epoch = False
        """Whether the script has passed a `start` to `guard.epochs`."""
        self._epochs_begun = 0
        self._has_stepped = False
        can_see_loops = script.is_enabled and settings.source_has("resume")
        self._has_a_loop = not can_see_loops
        """Whether the script has come to a loop that may train. If we cannot see its loops, we assume so."""
        script.call_when_loops_start(self._on_loops_start)

    @property
    def _is_checking(self) -> bool:
        """Whether this is rank 0, between `resume()` and the first step."""
        if self._has_stepped or self._folder.held is None:
            return False
        return self._current.ranks > 0

    @property
    def _job_has_trained_here(self) -> bool:
        """Whether this very job has trained in the run before."""
        return self._job_start.follows(self._earlier_start) or self._job_has_finished_the_run

    @property
    def _job_has_finished_the_run(self) -> bool:
        return self._folder.info().finished_at is not None

    @property
    def _has_another_length(self) -> bool:
        """Whether the script asks for another number of epochs or steps than the earlier training did."""
        return any(Fingerprint(arguments=self._length).argument_changes(self._earlier))

    # In `resume()`.

    def choose_run(self, objects: Mapping[str, Any] | None, setup: TrainerSetup | None) -> None:
        """Collective: pick the run's folder, before anything is loaded.

        `objects` is None if the script has not called `guard.resume()`.
        """
        self._has_objects = bool(objects)
        self._setup = setup
        self._new_settings = NewSettings(objects or {})
        # A process that the training starts must not inherit our seeds, or it would draw the same numbers.
        os.environ.pop(SEEDS_ENV, None)

        def on_rank_0(ranks: list[Any]) -> dict[str, Any]:
            self._take_fingerprint(len(ranks), objects)
            try:
                self._take_run()
            except PreemptError as error:
                return {"error": str(error)}
            # Only a new job can bring new settings. If the script has loaded a checkpoint of its own, the
            # values in its dicts may be state from there, and no settings.
            keeps_settings = self._job_has_trained_here or self._earlier.has_loaded_weights(self._current)
            earlier_settings = {} if keeps_settings else self._earlier.settings
            return {"run": vars(self._folder.info()), "settings": earlier_settings}

        reply = self._coordinator.exchange("resume()", None, on_rank_0)
        if "error" in reply:
            raise PreemptError(reply["error"])
        self._folder.adopt(RunInfo(**reply["run"]))
        self._earlier_settings = reply["settings"]

    def _take_fingerprint(self, world_size: int, objects: Mapping[str, Any] | None) -> None:
        """On rank 0: work out this training's fingerprint, as far as it is known at `resume()`."""
        self._current = dataclasses.replace(self._folder.at_entry, ranks=world_size)
        if objects is None:
            # The script has relied on `guard.dir` or `guard.finished`, so we must pick the run they named.
            return
        self._current = fingerprinting.at_resume(self._current, self._config, objects, self._setup)
        self._data.look_at_variables()
        if self._setup is not None:
            self._data.look_at("the training data", self._setup.data)
        data = self._data.summaries()
        # Data that no loader of ours reads is no part of the identity, but it still tells trainings apart.
        variables = as_stored({name: summary[:2] for name, summary in data.items()})
        self._current = self._current.extended(
            data=data, variables=variables, settings=self._new_settings.stored()
        )

    def _take_run(self) -> None:
        """Lock the folder of the run that fits the fingerprint, and read the fingerprint that it holds."""
        run = self._folder.claim(self._current)
        self._folder.adopt(run)
        stored = IDENTITY.read(self._folder.path()) or {}
        self._earlier = Fingerprint.read(stored)
        self._earlier_start = Start(*stored.get("trained_in", (None, "0")))

        has_nothing_to_do = run.finished_at is not None and not self._folder.job_has_interrupted_run()
        if self._job is None or not has_nothing_to_do:
            return
        if chain.is_link(self._job):
            # A link that was waiting may end quietly. A job that was submitted after the finish is a mistake.
            finished_at = finished_marker.finished_at(self._folder.path())
            chain.refuse_new_submission(self._job, finished_at or 0)

    def on_restore(self, restored: Restored | None) -> None:
        """The checkpoint `restored` has been loaded, or there was none."""
        self._has_loaded = restored is not None
        self._has_loaded_a_final_checkpoint = restored is not None and FINAL in restored.info
        if self._has_loaded:
            self._new_settings.apply(self._earlier_settings)
        held_run = self._folder.held
        if held_run is None:
            return

        changes = list(self._earlier.identity_changes(self._current))
        if self._has_loaded and changes:
            log.warning(
                "the training has changed: %s. It goes on from the checkpoint, which overrides the settings "
                "of its optimizers. To apply a new setting, make it after guard.resume().",
                listed(changes),
            )
        self._refuse_another_length()
        # A new job that has loaded a checkpoint replaces the stored fingerprint only once it has trained.
        if self._job_has_trained_here or not self._has_loaded:
            self._store_fingerprint()
        if self._has_objects and not self._job_has_finished_the_run:
            held_run.note_unfinished(holds_work=True)

    # From there to the first step.

    def on_loop(self, argument: str, length: int, *, start: int = 0) -> None:
        """The script has asked for a loop of this length. The first such loop says how long the run is."""
        self._has_a_loop = True
        if start > 0:
            self._starts_at_a_later_epoch = True
        if not self._length:
            self._length = {argument: length}
            self._refuse_another_length()

    def on_loader(self, loader: Any) -> None:
        """The script has given this loader to `guard.batches`."""
        self._has_a_loop = True
        if self._is_checking:
            self._data.note_loader(loader)

    def on_trainers_loader(self, loader: Any, name: str) -> None:
        """A framework is about to iterate over this loader."""
        if not self._is_checking or not name.startswith("train"):
            return
        if self._setup is not None:
            self._data.look_at(f"the loader {name}", self._setup.data_behind(loader))
        self._data.note_loader(loader)
        self._refuse_late_changes()

    def on_epoch_start(self) -> None:
        self._epochs_begun += 1

    def _on_loops_start(self) -> None:
        """The script has come to its first loop that may train, so it has loaded its data by now."""
        self._has_a_loop = True
        if self._is_checking and self._has_objects:
            self._data.look_again()
            self._refuse_late_changes()

    def on_step(self, *, saves_itself: bool) -> None:
        """Called at each safe point that does more than count. The first one makes the last checks."""
        if not self._is_checking:
            self._has_stepped = True
            return
        self._refuse_late_changes()
        if not self._has_loaded and not saves_itself:
            self._refuse_to_repeat_epochs()
        self._refuse_a_twin()
        # At the resume we guessed from the objects whether our checkpoints will hold this training's work.
        holds_work = not saves_itself
        if holds_work != self._has_objects:
            assert self._folder.held is not None
            self._folder.held.note_unfinished(holds_work=holds_work)
        self._has_stepped = True
        self._store_fingerprint()

    def before_finish(self, *, has_trained: bool) -> None:
        """Make the last checks if no safe point has. With no step, the loaded weights would be the result."""
        if not self._is_checking:
            return
        self._refuse_late_changes()
        if has_trained:
            self._has_stepped = True
            self._store_fingerprint()
        elif self._has_loaded:
            self._refuse_another_jobs_result()
        else:
            self._refuse_to_evaluate_nothing()

    # The refusals.

    def _refuse_late_changes(self) -> None:
        """Add what we have learned since `resume()` to the fingerprint, and raise if that shows a change."""
        known_changes = set(self._earlier.identity_changes(self._current))
        identity: dict[str, Any] = {}
        if self._current.trial:  # The sweeper may have suggested more parameters meanwhile.
            identity |= fingerprinting.of_trial(self._config)
        if self._setup is not None:
            identity |= fingerprinting.of_optimizers(self._setup.optimizers())
        self._current = self._current.extended(identity=identity, data=self._data.summaries())
        new_changes = set(self._earlier.identity_changes(self._current)) - known_changes
        must_be_unchanged = self._has_loaded and not self._allows_changes
        if new_changes and must_be_unchanged:
            raise refusals.another_training(self._folder.path(), self._earlier, self._current)

    def _refuse_another_length(self) -> None:
        """The loops of a run that this job has finished are empty, so it would pass for a longer training."""
        if not self._is_checking:
            return
        self._current = self._current.extended(arguments=self._length)
        if not self._has_another_length or not self._job_has_finished_the_run:
            return
        if self._folder.job_has_interrupted_run():
            return
        ((name, length),) = self._length.items()
        raise PreemptError(
            f"this job has finished the run in {self._folder.path()}, and trains no more in it, but "
            f"{name} was {self._earlier.arguments[name]} and is {length} now. If this is another training, "
            "give it a name of its own. To extend that run, submit a new job with its dir."
        )

    def _refuse_another_jobs_result(self) -> None:
        """Raise if this job was meant to train, but another job has taken all the steps already."""
        if self._job_has_trained_here or self._allows_changes:
            return
        is_meant_to_train = self._has_a_loop or self._setup is not None
        if not is_meant_to_train:
            return
        # A run that was stopped after its last step has only to finish, unless this job wants a shorter one.
        has_other_arguments = any(self._earlier.argument_changes(self._current))
        is_anothers_final_result = self._has_loaded_a_final_checkpoint and has_other_arguments
        if self._has_another_length or is_anothers_final_result:
            changes = refusals.changes(self._earlier, self._current)
            raise PreemptError(
                f"this job has trained no step, and would report the weights that another has left in "
                f"{self._folder.path()}: {changes}. {refusals.HOW_TO_PROCEED}"
            )

    def _refuse_to_evaluate_nothing(self) -> None:
        """Raise if a guard with no loop was meant to load an earlier guard's run, but got a new folder."""
        if not self._has_objects or self._has_a_loop:
            return
        if self._folder.is_numbered:
            raise PreemptError(
                "an earlier guard of this script has used the same dir, so this guard got the new folder "
                f"{self._folder.path()}, and has loaded nothing. To open the earlier guard's run, give both "
                "guards the same name."
            )

    def _refuse_to_repeat_epochs(self) -> None:
        """Catch a script that has loaded its own checkpoint, after a kill before the guard's first save.

        Such a script has trained weights, but the guard's loops would begin at epoch 0 again.
        """
        if not self._seems_to_have_loaded_its_own_weights():
            return
        text = (
            f"{self._folder.path()} has no checkpoint yet, so training counts from 0 again, but from other "
            "weights than the attempt before. If the script has loaded a checkpoint of its own, it would "
            "repeat epochs: pass the first one that is left, as in guard.epochs(n, start=epoch)."
        )
        # If the random numbers differ, they alone may explain the other weights. So we only warn then.
        has_same_rng = self._earlier.initial_rng == self._current.initial_rng
        is_certain = has_same_rng and settings.source_has("load_state_dict")
        if is_certain and not self._allows_changes:
            raise PreemptError(f"{text} If it has not, set on_change='continue'.")
        log.warning("%s", text)

    def _seems_to_have_loaded_its_own_weights(self) -> bool:
        """Whether the same script as before begins its first epoch again, but from other weights."""
        earlier = self._earlier
        current = self._current
        if not self._length:  # The script has none of our loops that count epochs or steps.
            return False
        if self._starts_at_a_later_epoch or self._epochs_begun > 1:
            return False
        earlier_has_stepped = bool(earlier.initial_rng)
        if not earlier_has_stepped or earlier.initial_weights == current.initial_weights:
            return False
        if any(earlier.identity_changes(current)) or any(earlier.argument_changes(current)):
            return False
        return settings.source_has("load_state_dict", "load")

    def _refuse_a_twin(self) -> None:
        """Raise if another training in this job has the same fingerprint.

        We do this in the first attempt and not after the requeue, so that no work is lost by it.
        """
        if self._has_loaded or self._current.trial:
            return
        can_be_started_again = identity.job_folder(self._job) is not None
        if not can_be_started_again:
            return
        twin = self._folder.indistinguishable_run(self._current)
        if twin is not None:
            raise PreemptError(
                f"nothing that we can see tells this training from the one in {twin}, so after a requeue one "
                "could get the other's weights. Give each a name of its own, as in name=f'run-{number}' or "
                "PREEMPT_NAME=run-$NUMBER."
            )

    # The stored fingerprint.

    def _store_fingerprint(self) -> None:
        """Write this training's fingerprint to `run.json`, keeping what the earlier one knows better."""
        earlier = self._earlier
        merged = dataclasses.replace(self._current, data=self._data.summaries(only_trained_on=True))
        if self._job_has_trained_here:
            merged = merged.without_what_varies(earlier)
        has_only_loaded = self._has_loaded and not self._has_stepped
        if has_only_loaded and earlier.ranks:  # No loader has shown yet which data is trained on.
            merged = dataclasses.replace(merged, data=earlier.data)
        if self._has_loaded and not self._allows_changes:
            merged = merged.extended(identity=earlier.identity, data=earlier.data)
        merged = self._with_the_runs_beginning(merged)

        if has_only_loaded and merged == earlier:
            return
        trained_in = [self._job_start.key, self._job_start.number]
        merged.write(self._folder.path(), trained_in=trained_in, numbered=self._folder.is_numbered)

    def _with_the_runs_beginning(self, fingerprint: Fingerprint) -> Fingerprint:
        """Give `fingerprint` the seed, weights and random state with which the run's training has begun."""
        earlier = self._earlier
        continues_earlier_training = self._has_loaded and earlier.ranks > 0
        # Until its first step, a script that has loaded its own weights may still be refused for that.
        may_yet_be_refused = bool(earlier.initial_rng) and not self._has_stepped
        if continues_earlier_training or may_yet_be_refused:
            return dataclasses.replace(
                fingerprint,
                initial_seed=earlier.initial_seed,
                initial_weights=earlier.initial_weights,
                initial_rng=earlier.initial_rng,
            )
        if not self._has_stepped:  # A stored `initial_rng` means that the run has taken a step.
            return dataclasses.replace(fingerprint, initial_rng="")
        return fingerprint
