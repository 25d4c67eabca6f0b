"""`Guard`, the class that a training script uses.

A guard checks its arguments and passes each call on to its `Attempt`, in `_training/`. Only `step` and
`should_stop` do some work here, because they run in every step and must be fast.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, TypeVar

from preempt._base.launch_context import RunContext
from preempt._base.log import log
from preempt._base.notice import Cause, Notice
from preempt._base.outcome import TERMINATED
from preempt._job.ending import listener
from preempt._job.state import chain
from preempt._job.state.job import current_job
from preempt._ranks.gate import Gate
from preempt._training.attempt import Attempt
from preempt._training.hooks import SaveHooks
from preempt._training.phases import Phase
from preempt.config import Config, signal_number
from preempt.errors import Aborted, ConfigError, PreemptError
from preempt.signals._workers import shield_new_workers

if TYPE_CHECKING:
    from preempt._data.loops.batches import Batches

_Hook = TypeVar("_Hook", bound=Callable[[Path], Any])

_LONGEST_REASON = 200
"""The reason given to `request_stop` is cut to this many characters, as it goes to all ranks and the log."""


class Guard:
    """Protects a training loop. It stops all ranks at one step, saves, requeues the job, and resumes.

    Use it as a context manager around the training, on every rank. All ranks must make the same guard calls
    in the same order. A guard works without Slurm and without a process group too. You may enter it before
    `init_process_group`, but call `resume` after that.

    A guard is entered only once. Several guards may follow one another in a script, but they must not nest.

    When the block is left normally, the guard calls `finish`. When it is left after a stop, the guard
    requeues the job, and Slurm kills the job soon after. So put clean-up that must complete in a `finally`
    clause inside the block.

    Args:
        config: A `Config`, a mapping of options, or an OmegaConf `DictConfig`.
        **options: Single options, which override those in `config`. `Config` lists them.

    Raises:
        PreemptError: An option is not valid. On entering the block: another guard is open, the ranks have
            options that do not match, or a live job holds the run's folder.

    Example:
        ::

            with preempt.Guard(dir="runs/gpt") as guard:
                guard.resume(model=model, optimizer=optimizer)
                for epoch in guard.epochs(10):
                    for batch in guard.batches(loader):
                        train_on(batch)
                        guard.step()
    """

    def __init__(self, config: Config | Mapping[Any, Any] | None = None, /, **options: Any) -> None:
        self._config = Config(config, **options)
        self._gate = Gate()
        self._attempt: Attempt | None = None
        self._hooks = SaveHooks()
        if self._config.chain:
            chain.join()
        listener.start(self._config)
        # The shield begins here and not on entry, for loaders that start their workers in between.
        self._shield = shield_new_workers([signal_number(self._config.signal)], holder=self)

    def __enter__(self) -> Guard:
        if self._attempt is not None:
            raise PreemptError("a guard is entered only once, and guards do not nest. Make a new Guard.")
        _exit_if_the_chain_has_stopped()
        # A tool may have named a function that makes the attempt, so that it can observe the training.
        factory_name = RunContext.current().attempt_factory
        make_attempt = pkgutil.resolve_name(factory_name) if factory_name else Attempt
        attempt = make_attempt(self._config, self._gate, self._hooks)
        self._attempt = attempt
        try:
            attempt.open()
        except BaseException:
            self._attempt = None
            raise
        return self

    def __exit__(
        self, _kind: type[BaseException] | None, error: BaseException | None, _traceback: TracebackType | None
    ) -> None:
        with self._shield:  # Leaving this block ends the shield.
            to_raise = self._open_attempt("__exit__").close(error)
        # Python raises `error` again by itself.
        if to_raise is not None and to_raise is not error:
            raise to_raise

    def __reduce__(self) -> tuple[type[Guard], tuple[Config]]:
        """A copy is a new guard with the same options, so an object that holds a guard can be pickled."""
        return Guard, (self._config,)

    @property
    def steps(self) -> int:
        """The number of steps done, over all attempts of the run. `resume` restores it."""
        return self._gate.steps

    @property
    def dir(self) -> Path:
        """The run's folder, which holds its checkpoints. You may write files of your own there.

        It is available once the guard is entered. If a job has several trainings, it is only a guess until
        `resume` has been called.
        """
        return self._entered_attempt("dir").dir

    @property
    def run_id(self) -> str:
        """The run's id, for experiment trackers. It is the same on all ranks, and after a requeue.

        It is available once the guard is entered. Like `dir`, it is certain only after `resume`.
        """
        return self._entered_attempt("run_id").run.run_id

    @property
    def restarts(self) -> int:
        """How many attempts of this run came before this one. It is available once the guard is entered."""
        return self._entered_attempt("restarts").run.attempt

    @property
    def finished(self) -> bool:
        """Whether this job has finished training.

        It is true after `finish`. It is also true from the start if Slurm runs a finished job once more, for
        example after a preemption during the evaluation. The guard's loops are then empty, and `step` raises
        an error. Read it after `resume`, which finds out whether the final checkpoint is still there.
        """
        return self._entered_attempt("finished").finished

    @property
    def save_due(self) -> bool:
        """Whether a script that writes its own checkpoints should write a periodic one now.

        Read it after `should_stop` has returned False. It is the same on all ranks. If you read True, the
        guard assumes that you have saved by the next `should_stop`.
        """
        return self._entered_attempt("save_due").is_own_save_due()

    def resume(self, /, **objects: object) -> Path | None:
        """Say which objects each checkpoint holds, and load the run's newest checkpoint into them.

        Every rank calls this once: after `init_process_group`, and before the first step, batch or save.

        Name the large state here, such as models and optimizers. Everything else that the training loops
        change is found and saved too, unless the option `track="named"` is set.

        Args:
            **objects: The objects to save and load, under names that you choose. Each may be a module, an
                optimizer, anything with `state_dict` and `load_state_dict`, an `Accelerator`, or a dict, list
                or other object that holds such things. They are refilled in place. None is ignored.

        Returns:
            The folder of the checkpoint that was loaded, or None if the run has none yet.

        Raises:
            PreemptError: It was called before, an object cannot be saved, the checkpoint does not fit the
                objects, or the folder holds another training's run.
        """
        restored = self._open_attempt("resume()").resume(objects)
        return restored.path if restored else None

    def epochs(self, n: int, *, start: int = 0) -> Iterator[int]:
        """Count epochs, in place of `range(n)`. After a resume, it begins with the interrupted epoch.

        Every rank loops over it. The job may save or stop between two epochs.

        Args:
            n: The number of epochs of the whole run.
            start: The first epoch if the run has no checkpoint yet. It is for a script that has loaded a
                checkpoint of its own.

        Returns:
            An iterator over the numbers of the epochs that are left.

        Raises:
            PreemptError: `n` or `start` is not a whole number of 0 or more.
        """
        attempt = self._open_attempt("epochs()")
        epochs = attempt.loops.epochs(n, start)
        attempt.claim.on_loop("the number of epochs", int(n), start=start)
        return epochs

    def batches(
        self, loader: Iterable[Any], *, name: str = "train", until_step: int | None = None
    ) -> Batches:
        """Wrap a training loader, so that a resumed run goes on with the batch after its last step.

        Every rank loops over it. It calls the sampler's `set_epoch`, unless your script does. Do not wrap
        validation loaders.

        Args:
            loader: A `DataLoader`, or another iterable of batches.
            name: The name under which the loader's position is saved. Each training loader needs its own.
            until_step: If given, go through the loader again and again until `steps` has reached this number.

        Returns:
            An iterable of batches. Its `len()` is the length of a whole epoch. Its method `enumerate()`
            yields each batch with its index in the epoch.

        Raises:
            PreemptError: An argument is not valid. A loader that cannot be resumed is refused in the loop.
        """
        attempt = self._open_attempt("batches()")
        batches = attempt.loops.batches(loader, name=name, until_step=until_step)
        attempt.claim.on_loader(loader)
        if batches.until_step is not None:
            attempt.claim.on_loop("until_step", batches.until_step)
        return batches

    def step(self) -> None:
        """Count a finished step, and save or stop here if the ranks have agreed to.

        Every rank calls this equally often: once after each optimizer step. If more lines follow in the body
        of the loop, the save and the stop wait until those have run. Most calls only add one to a counter.

        Raises:
            Preempted: The job stops, and its checkpoint is saved. Let this pass out of the guard's block.
            PreemptError: The run has finished, the ranks have made different calls, or saves keep failing.
        """
        # We write to the gate directly, because one more call would double the cost of an idle step.
        gate = self._gate
        gate.steps += 1
        if gate.steps >= gate.limit:
            self._open_attempt("step()").after_step()

    def should_stop(self) -> bool:
        """Count a finished step, and say whether the job must stop. The guard itself saves nothing here.

        Call this in place of `step` if your script writes its own checkpoints. Every rank calls it equally
        often, and all ranks get the same answer.

        Returns:
            True if you must save and leave the guard's block, which then requeues the job and raises
            `Preempted`. False if training goes on. `save_due` then says whether a periodic save is due.

        Raises:
            PreemptError: The run has finished, or the ranks have made different calls.
        """
        gate = self._gate
        gate.steps += 1
        if gate.steps < gate.limit:
            return False
        return self._open_attempt("should_stop()").should_stop()

    def save(self, *, keep: bool = True) -> Path:
        """Save a checkpoint now, and go on training.

        This is a collective, so every rank must call it. Call it after `step`, or after the loop over the
        batches. A checkpoint from between a batch and its `step` cannot be resumed exactly.

        Args:
            keep: If true, the checkpoint stays until you delete it. If false, it is pruned like a periodic
                one. Use `keep=False` before a long validation, so that a kill during it loses no training.

        Returns:
            The checkpoint's folder.

        Raises:
            PreemptError: The save has failed. The checkpoint before it is still there.
        """
        return self._open_attempt("save()").save(keep=bool(keep))

    def finish(self) -> None:
        """Save the final checkpoint, and mark the run as finished.

        This is a collective, so every rank must call it. Leaving the guard's block normally calls it for you.
        Call it yourself if the block goes on after training, as with an evaluation or with
        `destroy_process_group`.

        If the save fails, that is logged and the script goes on, so that it can still write its own outputs.

        Raises:
            Preempted: The job has stopped before this call, so the run is not finished.
            PreemptError: An earlier error of the guard's has cut training short, or the ranks have made
                different calls.
        """
        self._open_attempt("finish()").finish()

    def on_checkpoint(self, fn: _Hook) -> _Hook:
        """Have `fn(folder)` called during each save, so that it can add files of your own to the checkpoint.

        Add the hook on every rank, before the first save. It runs on every rank, so write each file on one
        rank only. After a restart, the files are in the folder that `resume` returns. If `fn` raises, that
        save fails.

        Args:
            fn: A function that takes the `Path` of the folder in which the checkpoint is being written.

        Returns:
            `fn` itself, so this method can be used as a decorator.

        Raises:
            PreemptError: `fn` is not callable.
        """
        _check_hook("on_checkpoint", fn)
        self._hooks.before_commit.append(fn)
        return fn

    def on_commit(self, fn: _Hook) -> _Hook:
        """Have `fn(folder)` called when a checkpoint is complete, for example to upload it.

        The hook runs on a thread of rank 0, or of each rank with `sync="independent"`. The folder is not
        pruned meanwhile. Errors of the hook are only logged. A stop waits for it for a quarter of `lead_s`,
        and the next attempt repeats a call that was cut short.

        Args:
            fn: A function that takes the `Path` of the checkpoint.

        Returns:
            `fn` itself, so this method can be used as a decorator.

        Raises:
            PreemptError: `fn` is not callable.
        """
        _check_hook("on_commit", fn)
        self._hooks.after_commit.append(fn)
        return fn

    def request_stop(self, reason: str = "", *, requeue: bool = True) -> None:
        """Ask all ranks to save and stop at one of their next steps. This call returns at once.

        One rank is enough. You may call it on any thread, and in a signal handler.

        Args:
            reason: A few words for the log and the run's record.
            requeue: If true, the job is requeued and exits with code 75. If false, it stops for good, with
                code 143.

        Raises:
            PreemptError: The guard has not been entered.
        """
        what = f"request_stop({str(reason)[:_LONGEST_REASON]!r})" if reason else "request_stop()"
        self._entered_attempt("request_stop()").notify(Notice(Cause.REQUESTED, what, requeue=bool(requeue)))

    def watch(self, *processes: Any) -> None:
        """Fail the job at once if one of these child processes dies before training ends.

        Use this for a helper that training waits for, such as a data server. Otherwise its death would make
        the job hang. Call it on the rank that has started the children. A child counts as dead if a signal
        ends it, or if it exits with a code other than 0. The training thread then gets a `PreemptError` that
        names the child.

        Args:
            *processes: Each is a started `subprocess.Popen` or `multiprocessing.Process`, or a child's pid.

        Raises:
            PreemptError: An argument is not a started child of this process.
        """
        self._open_attempt("watch()").watch(processes)

    def _entered_attempt(self, member: str) -> Attempt:
        """Return the attempt, for a `member` of the guard that also works after the block."""
        if self._attempt is None:
            raise PreemptError(
                f"guard.{member} needs a guard that is entered: `with preempt.Guard() as guard:`."
            )
        return self._attempt

    def _open_attempt(self, member: str) -> Attempt:
        """Return the attempt, for a `member` of the guard that works only inside the block."""
        attempt = self._entered_attempt(member)
        if attempt.phase is Phase.CLOSED:
            raise PreemptError(f"guard.{member} was called after the guard's block. Move it inside.")
        return attempt


def _exit_if_the_chain_has_stopped() -> None:
    """A link that was waiting in the queue must not train on, if an earlier link was stopped for good."""
    job = current_job()
    if job is None or not chain.is_link(job):
        return
    reason = chain.stays_stopped(job)
    if reason:
        log.info("%s", reason)
        raise Aborted(TERMINATED, reason)


def _check_hook(method: str, fn: object) -> None:
    if not callable(fn):
        raise ConfigError(
            f"guard.{method}() was given {fn!r}, which is not callable. Give a function that takes a folder."
        )


def attempt_of(guard: Guard) -> Attempt:
    """Return the interface behind an open guard. This is for adapters."""
    return guard._open_attempt("resume()")
