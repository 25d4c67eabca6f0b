"""Sees that a training goes on only from its own checkpoint.

At `resume()`, rank 0 takes the training's fingerprint, and `RunFolder` picks the run by that. Some parts are
known only later: data that the script loads below `resume()`, a trainer's optimizers, the number of epochs.
The run is taken by then, so a difference in one of these is refused, before anything is saved.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from preempt._base.launch_context import SEEDS_ENV
from preempt._base.log import log
from preempt._checkpoint.kinds import listed
from preempt._checkpoint.manager import Restored
from preempt._checkpoint.manifest import FINAL
from preempt._job.state import chain, run_dir
from preempt._job.state.run_dir import IDENTITY
from preempt._job.state.start import Start
from preempt._run import finished_marker, refusals
from preempt._run.fingerprint import Fingerprint, as_stored
from preempt._run.folder import RunFolder
from preempt._run.run import RunInfo
from preempt._script import settings
from preempt._script.data_summary import TrainingData
from preempt._script.script import Script
from preempt._training import fingerprinting
from preempt._training.coordinator import Coordinator
from preempt._training.fingerprinting import TrainerSetup
from preempt._training.lifecycle import Lifecycle
from preempt._training.new_settings import NewSettings
from preempt.errors import PreemptError

_OF_THE_BEGINNING = ("initial_seed", "initial_weights", "initial_rng")


class RunClaim:
    """For the training thread. Every rank calls all of its methods, and `settle` is collective."""

    def __init__(self, life: Lifecycle, folder: RunFolder, coordinator: Coordinator, script: Script) -> None:
        self._config, self._job, self._start = life.config, life.job, run_dir.this_start(life.job)
        self._folder, self._coordinator = folder, coordinator
        self._has_objects = False
        self._setup: TrainerSetup | None = None
        self._now, self._then = Fingerprint(), Fingerprint()
        """On rank 0: the fingerprints of this training, and of the one that has last trained in its run."""
        self._trained_in = self._start
        """The start of a job in which that was."""
        self._data, self._new_settings = TrainingData(), NewSettings({})
        self._earlier_settings: Mapping[str, Any] = {}
        self._length: dict[str, int] = {}
        self._epochs_begun = 0
        self._is_restored = self._was_finished = self._has_stepped = self._passes_its_epoch = False
        self._has_a_loop = not (script.is_enabled and settings.source_has("resume"))
        """Whether the script has come to a loop that may train. If we cannot see its loops, we assume so."""
        script.call_when_loops_start(self._on_loops_start)

    @property
    def _is_deciding(self) -> bool:
        """Whether this is rank 0, between `resume()` and the first step."""
        return self._folder.held is not None and self._now.ranks > 0 and not self._has_stepped

    @property
    def _is_a_repeat(self) -> bool:
        """Whether this very job has trained in the run before."""
        return self._start.follows(self._trained_in) or self._folder.info().finished_at is not None

    @property
    def _has_another_length(self) -> bool:
        return any(Fingerprint(arguments=self._length).argument_changes(self._then))

    # `resume()`.

    def settle(self, objects: Mapping[str, Any] | None, setup: TrainerSetup | None) -> None:
        """Pick the run's folder, before anything is loaded. `objects` is None if nobody called `resume`."""
        self._has_objects, self._setup = bool(objects), setup
        self._new_settings = NewSettings(objects or {})
        # A process that training starts must not draw the same numbers again.
        os.environ.pop(SEEDS_ENV, None)

        def on_rank_0(ranks: list[Any]) -> dict[str, Any]:
            self._take_fingerprint(len(ranks), objects)
            try:
                self._take_run()
            except PreemptError as error:
                return {"error": str(error)}
            keeps_settings = self._is_a_repeat or self._then.has_loaded_weights(self._now)
            return {
                "run": vars(self._folder.info()),
                "settings": {} if keeps_settings else self._then.settings,
            }

        reply = self._coordinator.exchange("resume()", None, on_rank_0)
        if "error" in reply:
            raise PreemptError(reply["error"])
        self._folder.adopt(RunInfo(**reply["run"]))
        self._earlier_settings = reply["settings"]

    def _take_fingerprint(self, ranks: int, objects: Mapping[str, Any] | None) -> None:
        self._now = dataclasses.replace(self._folder.at_entry, ranks=ranks)
        if objects is None:  # The script has gone by `guard.dir` or `guard.finished`, so they must hold.
            return
        self._now = fingerprinting.at_resume(self._now, self._config, objects, self._setup)
        self._data.look_at_variables()
        if self._setup is not None:
            self._data.look_at("the training data", self._setup.data)
        data = self._data.summaries()
        # Data that no loader of ours reads is no part of the identity, but it still tells trainings apart.
        variables = as_stored({name: summary[:2] for name, summary in data.items()})
        self._now = self._now.extended(data=data, variables=variables, settings=self._new_settings.stored())

    def _take_run(self) -> None:
        run = self._folder.claim(self._now)
        self._folder.adopt(run)
        stored = IDENTITY.read(self._folder.path()) or {}
        self._then, self._trained_in = Fingerprint.read(stored), Start(*stored.get("trained_in", (None, "0")))
        has_nothing_to_do = run.finished_at is not None and not self._folder.job_waits()
        if self._job and chain.is_link(self._job) and has_nothing_to_do:
            chain.refuse_if_fresh(self._job, finished_marker.finished_at(self._folder.path()) or 0)

    def on_restore(self, restored: Restored | None) -> None:
        """The objects have been loaded, if there was a checkpoint."""
        self._is_restored = restored is not None
        self._was_finished = restored is not None and FINAL in restored.info
        if restored:
            self._new_settings.apply(self._earlier_settings)
        if self._folder.held is None:
            return
        changes = list(self._then.identity_changes(self._now))
        if restored and changes:
            log.warning(
                "the training has changed: %s. It goes on from the checkpoint, which overrides the settings "
                "of its optimizers. To apply a new setting, make it after guard.resume().",
                listed(changes),
            )
        self._refuse_another_length()
        if self._is_a_repeat or not restored:  # A new job's context counts only once it has trained.
            self._write()
        if self._has_objects and self._folder.info().finished_at is None:
            self._folder.held.note_unfinished(holds_work=True)

    # From there to the first step.

    def on_loop(self, argument: str, length: int, *, start: int = 0) -> None:
        """The script has asked for a loop of this length. The first one says how long the run is to be."""
        self._has_a_loop = True
        self._passes_its_epoch |= start > 0
        if not self._length:
            self._length = {argument: length}
            self._refuse_another_length()

    def on_loader(self, loader: Any) -> None:
        self._has_a_loop = True
        if self._is_deciding:
            self._data.note_loader(loader)

    def on_trainers_loader(self, loader: Any, name: str) -> None:
        if self._is_deciding and name.startswith("train"):
            if self._setup is not None:
                self._data.look_at(f"the loader {name}", self._setup.data_behind(loader))
            self._data.note_loader(loader)
            self._refuse_late_changes()

    def on_epoch_start(self) -> None:
        self._epochs_begun += 1

    def _on_loops_start(self) -> None:
        self._has_a_loop = True
        if self._is_deciding and self._has_objects:
            self._data.look_again()
            self._refuse_late_changes()

    def on_step(self, *, saves_itself: bool) -> None:
        if self._is_deciding:
            self._refuse_late_changes()
            if not (self._is_restored or saves_itself):
                self._refuse_to_repeat_epochs()
            self._refuse_a_twin()
            if saves_itself == self._has_objects:  # The objects given to `resume` were a wrong guide to that.
                assert self._folder.held is not None
                self._folder.held.note_unfinished(holds_work=not saves_itself)
            self._has_stepped = True
            self._write()
        self._has_stepped = True

    def before_finish(self, *, has_trained: bool) -> None:
        """A training that has taken no step ends with the weights that it has found."""
        if not self._is_deciding:
            return
        self._refuse_late_changes()
        if has_trained:
            self._has_stepped = True
            self._write()
        elif self._is_restored:
            self._refuse_anothers_result()
        elif self._has_objects and self._folder.is_numbered and not self._has_a_loop:
            raise PreemptError(
                f"this is a later guard in its dir, so it got the new folder {self._folder.path()}, and has "
                "loaded nothing. To open the earlier guard's run, give both guards the same name."
            )

    # Refusals.

    def _refuse_late_changes(self) -> None:
        known = set(self._then.identity_changes(self._now))
        identity: dict[str, Any] = {}
        if self._now.trial:  # It may have suggested more parameters on the way.
            identity |= fingerprinting.of_trial(self._config)
        if self._setup is not None:
            identity |= fingerprinting.of_optimizers(self._setup.optimizers())
        now = self._now = self._now.extended(identity=identity, data=self._data.summaries())
        changes = [each for each in self._then.identity_changes(now) if each not in known]
        if changes and self._is_restored and self._config.on_change != "continue":
            raise refusals.another_training(self._folder.path(), self._then, now)

    def _refuse_another_length(self) -> None:
        """A run that this job has finished has no loops, so it would pass for a longer one."""
        if not self._is_deciding:
            return
        self._now = self._now.extended(arguments=self._length)
        if (
            self._has_another_length
            and self._folder.info().finished_at is not None
            and not self._folder.job_waits()
        ):
            ((name, length),) = self._length.items()
            raise PreemptError(
                f"this job has finished the run in {self._folder.path()}, and trains no more in it, but "
                f"{name} was {self._then.arguments[name]} and is {length} now. If this is another training, "
                "give it a name of its own. To extend that run, submit a new job with its dir."
            )

    def _refuse_anothers_result(self) -> None:
        is_meant_to_train = self._has_a_loop or self._setup is not None
        if self._is_a_repeat or not is_meant_to_train or self._config.on_change == "continue":
            return
        # A run that was stopped after its last step has only to finish, unless this job wants a shorter one.
        if self._has_another_length or (self._was_finished and any(self._then.argument_changes(self._now))):
            raise PreemptError(
                f"this job has trained no step, and would report the weights that another has left in "
                f"{self._folder.path()}: {refusals.changes(self._then, self._now)}. {refusals.WAYS_OUT}"
            )

    def _refuse_to_repeat_epochs(self) -> None:
        """For a script that loads its own checkpoint, and was killed before the guard's first save."""
        starts_over = bool(self._length) and not self._passes_its_epoch and self._epochs_begun <= 1
        then, now = self._then, self._now
        has_other_weights = bool(then.initial_rng) and then.initial_weights != now.initial_weights
        may_load = settings.source_has("load_state_dict", "load")
        is_the_same_script = not (any(then.identity_changes(now)) or any(then.argument_changes(now)))
        if not (starts_over and has_other_weights and is_the_same_script and may_load):
            return
        text = (
            f"{self._folder.path()} has no checkpoint yet, so training counts from 0 again, but from other "
            "weights than the attempt before. If the script has loaded a checkpoint of its own, it would "
            "repeat epochs: pass the first one that is left, as in guard.epochs(n, start=epoch)."
        )
        is_certain = then.initial_rng == now.initial_rng and settings.source_has("load_state_dict")
        if is_certain and self._config.on_change != "continue":
            raise PreemptError(f"{text} If it has not, set on_change='continue'.")
        log.warning("%s", text)  # Other random numbers give other weights too.

    def _refuse_a_twin(self) -> None:
        """It is refused in the first attempt, when no work of its own is lost."""
        can_be_started_again = run_dir.job_folder(self._job) is not None
        if self._is_restored or self._now.trial or not can_be_started_again:
            return
        twin = self._folder.twin_of(self._now)
        if twin is not None:
            raise PreemptError(
                f"nothing that we can see tells this training from the one in {twin}, so after a requeue one "
                "could get the other's weights. Give each a name of its own, as in name=f'run-{number}' or "
                "PREEMPT_NAME=run-$NUMBER."
            )

    # The stored fingerprint.

    def _write(self) -> None:
        then = self._then
        new = dataclasses.replace(self._now, data=self._data.summaries(only_trained_on=True))
        if self._is_a_repeat:
            new = new.without_what_varies(then)
        is_passing_over = self._is_restored and not self._has_stepped
        if is_passing_over and then.ranks:  # No loader has shown yet which data is trained on.
            new = dataclasses.replace(new, data=then.data)
        if self._is_restored and self._config.on_change != "continue":
            new = new.extended(identity=then.identity, data=then.data)
        # Until its first step, a script that has loaded its own weights may still be refused for that.
        if (then.ranks and self._is_restored) or (then.initial_rng and not self._has_stepped):
            beginning = {name: getattr(then, name) for name in _OF_THE_BEGINNING}
            new = dataclasses.replace(new, **beginning)
        elif not self._has_stepped:
            new = dataclasses.replace(new, initial_rng="")
        if new != then or not is_passing_over:
            start = [self._start.key, self._start.number]
            new.write(self._folder.path(), trained_in=start, numbered=self._folder.is_numbered)
