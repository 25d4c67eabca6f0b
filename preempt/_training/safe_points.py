"""What happens at a safe point: the ranks agree on what is due, and then they save, stop or go on.

A safe point is a place in the script from which training can resume, such as the end of a step. Most of them
never get here: `guard.step()` only counts while the gate is open. The gate is closed by a notice, by a change
of phase, or by reaching a step that the options ask to be saved.

With a closed gate, a step goes through `after_step`, `_agree_and_act` and `_obey_notice`. If the notice asks
for a stop, the path goes on in `stop.py`. Otherwise `_reopen_gate` lets training go on at full speed.
"""

from __future__ import annotations

from pathlib import Path

from preempt._base import this_rank
from preempt._base.log import log
from preempt._base.notice import Notice, merge
from preempt._base.waits import waits
from preempt._data.ddp import check_even_inputs, is_in_a_join
from preempt._data.loops.progress import Progress
from preempt._run.folder import RunFolder
from preempt._script.script import Script
from preempt._torch import rank_device
from preempt._training.coordinator import RankCoordinator
from preempt._training.failures import FailureHandler
from preempt._training.phases import Finished, Phase, StopAgreed
from preempt._training.resume import Resumer
from preempt._training.run_claim import RunClaim
from preempt._training.saver import Saver
from preempt._training.state import AttemptState
from preempt._training.stop import Stopper
from preempt._training.watchdog import Watchdog
from preempt.errors import PreemptError
from preempt.signals._registry import registry


class SafePoints:
    """The safe points and the script's own calls of `save()`.

    The public methods are for the training thread. They are collective, unless the ranks are independent.
    """

    def __init__(
        self,
        state: AttemptState,
        folder: RunFolder,
        script: Script,
        loops: Progress,
        coordinator: RankCoordinator,
        saver: Saver,
        watchdog: Watchdog,
        failures: FailureHandler,
        claim: RunClaim,
        resumer: Resumer,
        stopper: Stopper,
    ) -> None:
        self._state = state
        self._gate = state.gate
        self._folder = folder
        self._script = script
        self._loops = loops
        self._coordinator = coordinator
        self._saver = saver
        self._watchdog = watchdog
        self._failures = failures
        self._claim = claim
        self._resumer = resumer
        self._stopper = stopper
        self.script_saves_itself = False
        """Whether the script has called `should_stop()`, and so writes its own checkpoints."""
        self._agreed_notice: Notice | None = None
        """A notice on which the ranks have agreed, and which waits for the end of the loop's body."""
        self._compares_steps_each_epoch = False
        """Whether to check after each epoch that all ranks have taken the same number of steps."""
        self._has_warned_of_save_in_step = False

    # The three kinds of safe point.

    def after_step(self) -> None:
        """The safe point of a step that has been counted and has found the gate closed."""
        if rank_device.is_capturing():
            return  # A CUDA graph is being captured. The gate stays closed, so the next step acts.
        self._check_that_training_may_go_on(is_step=True)
        self._agree_and_act(self._scheduled_save(), is_step=True)

    def between_steps(self) -> None:
        """A safe point that is not a step, such as the one between two epochs."""
        self._check_that_training_may_go_on(is_step=False)
        if self._compares_steps_each_epoch:
            with self._failures.waiting_for_ranks():
                check_even_inputs(self._coordinator.exchange("the end of an epoch", self._gate.steps, list))
        if self.script_saves_itself:
            return  # Only `should_stop()` can tell such a script to save, so we must not stop it here.
        self._gate.count_extra()
        if self._gate.steps >= self._gate.limit:
            self._agree_and_act(None, is_step=False)

    def should_stop(self) -> bool:
        """The safe point of a script that saves by itself. Return whether it must save and leave."""
        if self._state.has_seen(StopAgreed) and self._stopper.outcome is None:
            return True  # The script has had this answer before, and asks again.
        if rank_device.is_capturing():
            return False
        self.script_saves_itself = True
        self._script.close()
        self._saver.end_own_save()
        self._check_that_training_may_go_on(is_step=True)
        with self._failures.waiting_for_ranks():
            notice = self._agree(self._scheduled_save())
            if notice is not None and notice.cause is not None:
                self._stopper.begin(notice, self_saved=True)
                self._loops.freeze()
                return True
        if notice is not None:
            self._saver.ask_for_own_save()
            self._folder.answer_saves(notice, error="this job saves by itself, with should_stop()")
        self._reopen_gate()
        return False

    # Agreeing on a notice, and obeying it.

    def _scheduled_save(self) -> Notice | None:
        """Return a notice if the options ask for this step to be saved. All ranks get the same answer."""
        steps = self._gate.steps
        if self._saver.next_scheduled_step(steps - 1) != steps:
            return None
        return Notice(None, "save_every_steps", periodic=True)

    def _agree_and_act(self, scheduled: Notice | None, *, is_step: bool) -> None:
        """Agree on a notice. Obey it now, or when the rest of the loop's body has run."""
        with self._failures.waiting_for_ranks():
            self._agreed_notice = merge([self._agree(scheduled), self._agreed_notice])
        if is_step and self._agreed_notice is not None:
            # A resumed script goes on with the next batch, so it would miss the lines below `guard.step()`.
            # If the script leaves its loop in those lines, the next safe point obeys the notice.
            is_postponed = self._script.wait_for_end_of_body(self._obey_notice)
            if is_postponed:
                self._reopen_gate()
                return
        self._obey_notice()

    def _agree(self, scheduled: Notice | None) -> Notice | None:
        """Return the notice that all ranks obey at this safe point, if any. All of them have `scheduled`."""
        registry.reclaim()  # Another library may have replaced our signal handlers.
        registry.flush()  # A signal that has just arrived must become a notice now.
        self._state.raise_if_failed()
        if self._saver.error is not None:
            raise self._saver.error
        return self._coordinator.agree_on_notice(scheduled)

    def _obey_notice(self, *, even_if_saved: bool = False) -> None:
        """Do what the agreed notice asks for, if there is one. A stop raises `Preempted`."""
        notice = self._agreed_notice
        self._agreed_notice = None
        self._script.stop_waiting()
        if notice is not None:
            with self._failures.waiting_for_ranks():
                if notice.cause is not None:
                    self._stopper.save_and_stop(notice)
                elif notice.periodic:
                    self._saver.save_in_background(even_if_saved=even_if_saved)
                else:
                    self._save_on_request(notice)
        self._reopen_gate()

    def _save_on_request(self, notice: Notice) -> None:
        """Save for a signal or for the command `preempt save`."""
        has_saved = self._saver.save_on_request(notice)
        if not has_saved:
            return
        # A stop that came during this save can use it, and need not wait for another step and another save.
        stop = self._coordinator.share_late_stop()
        if stop is not None:
            self._stopper.begin(stop)
            self._stopper.raise_preempted()

    def _reopen_gate(self) -> None:
        """Let the steps up to the next scheduled save pass without a check, unless more work is waiting."""
        self._gate.reopen(self._saver.next_scheduled_step(self._gate.steps), self._must_check_next_step)

    def _must_check_next_step(self) -> bool:
        """Whether the next safe point has work to do, so that the gate must stay closed."""
        registry.flush()
        if any(observer.every_step for observer in self._state.observers):
            return True
        if self._state.phase is not Phase.RUNNING or self._saver.error is not None:
            return True
        if self._agreed_notice is not None or self._script.awaits_first_step:
            return True
        return self._saver.awaits_own_save or self._coordinator.agreement.busy

    # The checks at each safe point.

    def _check_that_training_may_go_on(self, *, is_step: bool) -> None:
        """Raise if the run has stopped or finished, or is set up wrongly. Resume if the script has not."""
        state = self._state
        if state.has_seen(StopAgreed):  # The script has caught `Preempted`, and trains on.
            self._stopper.raise_preempted()
        self._resumer.ensure_resumed()
        if state.has_seen(Finished):
            raise PreemptError(
                "this run has finished, so it takes no more steps. Slurm may start a finished job again: "
                "skip training if guard.finished is true."
            )
        _, world_size = this_rank.rank_and_size()
        if world_size > state.size:
            raise PreemptError(
                "the process group was made after guard.resume(), so each rank would act by itself. "
                "Call init_process_group first."
            )
        self._claim.on_step(saves_itself=self.script_saves_itself)
        self._saver.repeat_unfinished_commit_hooks()
        if not is_step:
            return
        if self._script.awaits_first_step:
            self._check_first_step()
        for observer in state.observers:
            if observer.every_step:
                observer.on_step()

    def _check_first_step(self) -> None:
        """Refuse now what would otherwise fail only at the first save, when hours of work may be lost."""
        try:
            self._resumer.refuse_dropped_optimizers()
            if not self.script_saves_itself:
                self._saver.check_disk_space()
            self._script.on_first_step(saves_in_hooks=self._saver.has_checkpoint_hooks)
            self._refuse_uneven_inputs()
        except PreemptError as error:
            self._state.remember_fatal_error(error)
            raise

    def _refuse_uneven_inputs(self) -> None:
        """DDP's `join()` lets ranks take different numbers of steps, but then they cannot agree on one."""
        if self._state.size == 1 or self._state.is_independent:
            return
        if not is_in_a_join(self._script.modules()):
            return
        with self._failures.waiting_for_ranks():
            lengths = self._coordinator.exchange("the first step", self._loops.pass_length(), list)
        check_even_inputs(lengths)
        # If some loader has no length, only the end of an epoch can show that the inputs are uneven.
        self._compares_steps_each_epoch = None in lengths

    # Saves that the script or an adapter asks for.

    def save(self, *, keep: bool) -> Path:
        """Carry out `guard.save()`, and return the checkpoint's folder."""
        self._warn_of_save_in_step()
        with self._failures.waiting_for_ranks():
            self._meet_to_save()
            line = self._script.position.saving_line()
            label = f"guard.save() {line}"
            newest = self._saver.saved_work.checkpoint
            if newest is not None and self._script.is_on_the_way:
                # The script has resumed from a later line, so an earlier attempt has made this save.
                return self._find_or_keep(label) if keep else newest
            path = self._save_unless_resumed_here(line)
            if keep:
                self._saver.keep(path, label)
        if self._script.skips_rest_of_body and not self._loops.in_a_step:
            self._script.wait_for_end_of_body(self._save_at_end_of_body)
        return path

    def _warn_of_save_in_step(self) -> None:
        """Warn once if the script saves after it has taken a batch, and before it has counted the step."""
        if self._has_warned_of_save_in_step or self._state.rank != 0:
            return
        if self._loops.in_a_step:
            self._has_warned_of_save_in_step = True
            log.warning(
                "guard.save() came between a batch and its guard.step(), so a run that resumes from it "
                "misses that step and is not exact. Call save() after step()."
            )

    def _find_or_keep(self, label: str) -> Path:
        """Return the checkpoint that an earlier attempt kept with this label, or else keep the newest one."""
        kept = self._saver.find_kept(label)
        if kept is not None:
            return kept
        newest = self._saver.saved_work.checkpoint
        assert newest is not None
        self._saver.keep(newest, label)
        return newest

    def _save_unless_resumed_here(self, line: tuple[str, int] | None) -> Path:
        """Save, unless the loaded checkpoint was written by this very call of `guard.save()`."""
        has_resumed_here = line is not None and line == self._script.loaded_notes.saving_line
        with self._script.asked_to_save():
            newest = self._saver.saved_work.checkpoint
            if has_resumed_here and newest is not None:
                return newest
            return self._saver.save("asked").path

    def _save_at_end_of_body(self) -> None:
        """Save once more, after the lines below a `guard.save()`.

        A script that resumed from the first save would miss those lines, which may hold a validation.
        """
        if self._agreed_notice is not None:
            self._obey_notice(even_if_saved=True)
            return
        with self._failures.waiting_for_ranks():
            self._saver.save_in_background(even_if_saved=True)

    def save_before_long_work(self, work_s: float | None, *, even_if_quick: bool) -> None:
        """Save before work that has no safe points, such as a validation, if that is worth the time.

        A stop cannot interrupt such work. After this save, the job can be killed there and lose no training.

        Args:
            work_s: How long the work took before, or None if that is not known. Then we always save.
            even_if_quick: Save before quick work too, provided that saving is cheap.
        """
        if not self._state.is_managed:
            return
        wants_save = _is_save_worthwhile(work_s, self._saver.saved_work.save_s, even_if_quick=even_if_quick)
        with self._failures.waiting_for_ranks():
            if self._coordinator.exchange(f"a validation after step {self._gate.steps}", wants_save, any):
                self._meet_to_save()
                self._saver.save_in_background()

    def on_loop_end(self) -> None:
        """Save the work of an independent rank, which may now wait for the others in a collective.

        It has no safe point there, so it could not save if a stop came.
        """
        has_other_ranks = self._state.is_independent and self._state.size > 1
        if has_other_ranks and not self.script_saves_itself:
            with self._failures.waiting_for_ranks():
                self._saver.save_in_background(even_if_saved=True)

    def _meet_to_save(self) -> None:
        """Wait until all ranks have come to a save that no notice has asked for."""
        # A script that saves by itself may still save between `should_stop()` and leaving the block. The
        # stop has no outcome yet at that time.
        if self._state.has_seen(StopAgreed) and self._stopper.outcome is not None:
            self._stopper.raise_preempted()
        self._resumer.ensure_resumed()
        self._coordinator.meet_to_save()
        self._watchdog.ignore_this_stretch()


def _is_save_worthwhile(work_s: float | None, save_s: float, *, even_if_quick: bool) -> bool:
    """Whether a save of `save_s` seconds is better than letting a stop wait for `work_s` seconds of work."""
    if work_s is None:
        return True
    if even_if_quick:
        return save_s < max(work_s, waits.cheap_s)
    return work_s > max(save_s, waits.cheap_s)
