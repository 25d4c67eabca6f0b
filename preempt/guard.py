"""`Guard`: the lifecycle, as a training script sees it."""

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
from preempt._training.attempt import Attempt, SaveHooks
from preempt._training.phases import Phase
from preempt.config import Config, signal_number
from preempt.errors import Aborted, ConfigError, PreemptError
from preempt.signals._workers import shield_new_workers

if TYPE_CHECKING:
    from preempt._data.batches import Batches

_Hook = TypeVar("_Hook", bound=Callable[[Path], Any])


class Guard:
    """Brings all ranks to a stop at one step, saves, requeues, and resumes to the same bits.

    A context manager, entered once, on every rank. `config` is a `Config`, a mapping or a `DictConfig`,
    and `options` override it. It may be entered before `init_process_group`, and needs neither that nor
    Slurm. Guards may follow one another, but not nest.
    """

    def __init__(self, config: Config | Mapping[Any, Any] | None = None, /, **options: Any) -> None:
        self._config = Config(config, **options)
        self._gate = Gate()
        self._attempt: Attempt | None = None
        self._hooks = SaveHooks()
        if self._config.chain:
            chain.join()
        listener.start(self._config)
        self._shield = shield_new_workers([signal_number(self._config.signal)], holder=self)

    def __enter__(self) -> Guard:
        if self._attempt is not None:
            raise PreemptError("a guard is entered only once, and guards do not nest. Make a new Guard.")
        if (job := current_job()) and chain.is_link(job) and (why := chain.stays_stopped(job)):
            log.info("%s", why)
            raise Aborted(TERMINATED, why)
        factory = RunContext.current().attempt_factory
        make = pkgutil.resolve_name(factory) if factory else Attempt
        attempt = self._attempt = make(self._config, self._gate, self._hooks)
        try:
            attempt.open()
        except BaseException:
            self._attempt = None
            raise
        return self

    def __exit__(
        self, _kind: type[BaseException] | None, error: BaseException | None, _traceback: TracebackType | None
    ) -> None:
        with self._shield:
            leaving = self._open("__exit__").close(error)
        if leaving is not None and leaving is not error:
            raise leaving

    def __reduce__(self) -> tuple[type[Guard], tuple[Config]]:
        """A copy is a new guard with the same options, so a job that holds one can be pickled."""
        return Guard, (self._config,)

    @property
    def steps(self) -> int:
        """Steps done, over all attempts."""
        return self._gate.steps

    @property
    def dir(self) -> Path:
        """The run's folder."""
        return self._entered("dir").dir

    @property
    def run_id(self) -> str:
        """An id that is the same on all ranks and survives requeues, for trackers."""
        return self._entered("run_id").run.run_id

    @property
    def restarts(self) -> int:
        """How many attempts came before this one."""
        return self._entered("restarts").run.attempt

    @property
    def finished(self) -> bool:
        """Whether this job has finished training: just now, or before Slurm started it once more."""
        return self._entered("finished").finished

    @property
    def save_due(self) -> bool:
        """After a false `should_stop()`: whether it is time for a periodic save. The same on all ranks."""
        return self._entered("save_due").is_own_save_due()

    def resume(self, /, **objects: object) -> Path | None:
        """Track `objects`, load the newest complete checkpoint into them, and return its folder, if any.

        Every rank calls this once, before training. Name the large state here: models and optimizers, also in
        dicts and lists, or an `Accelerator`. Any other object is refilled in place, and None is passed over.
        What else the loops change is found and saved too, unless `track="named"` is set.
        """
        restored = self._open("resume()").resume(objects)
        return restored.path if restored else None

    def epochs(self, n: int, *, start: int = 0) -> Iterator[int]:
        """Epoch numbers from where the run stopped up to `n`, with a safe point between epochs.

        `start` is the first epoch when the run has no checkpoint, for a script that has loaded its own.
        """
        attempt = self._open("epochs()")
        epochs = attempt.loops.epochs(n, start)
        attempt.claim.on_loop("the number of epochs", int(n), start=start)
        return epochs

    def batches(
        self, loader: Iterable[Any], *, name: str = "train", until_step: int | None = None
    ) -> Batches:
        """Batches from where the run stopped. Has `len()`, and `.enumerate()` for true indices.

        Calls the sampler's `set_epoch`, unless the script does. With `until_step` it cycles through epochs
        until that many steps are done.
        Each training loader has its own `name`; validation loaders are not wrapped.
        """
        attempt = self._open("batches()")
        batches = attempt.loops.batches(loader, name=name, until_step=until_step)
        attempt.claim.on_loader(loader)
        if batches.until_step is not None:
            attempt.claim.on_loop("until_step", batches.until_step)
        return batches

    def step(self) -> None:
        """Count a finished step, and save or stop here if the ranks have agreed to.

        Every rank calls this equally often, once for each optimizer step. If more lines follow in the loop's
        body, the save and the stop wait for them.
        """
        gate = self._gate
        gate.steps += 1
        if gate.steps >= gate.limit:
            self._open("step()").after_step()

    def should_stop(self) -> bool:
        """In place of `step()`, for those who save by themselves: count the step, and say whether to stop.

        All ranks get the same answer. After a true one, save and leave the block, which requeues and exits.
        After a false one, see `save_due`.
        """
        gate = self._gate
        gate.steps += 1
        return gate.steps >= gate.limit and self._open("should_stop()").should_stop()

    def save(self, *, keep: bool = True) -> Path:
        """Collective: save now, go on, and return the checkpoint's folder, which stays until you delete it.

        With `keep=False` it is pruned like a periodic checkpoint. Use that before a long validation, so that
        a stop during the validation loses no training. Call it after `step()` or the batches loop.
        """
        return self._open("save()").save(keep=bool(keep))

    def finish(self) -> None:
        """Collective: the final save and the finished marker. Leaving the block normally calls it.

        If the save fails, that is logged and the script goes on, so that it can write its own outputs.
        """
        self._open("finish()").finish()

    def on_checkpoint(self, fn: _Hook) -> _Hook:
        """Call `fn(folder)` on every rank before each commit. Usable as a decorator.

        The files that it writes there are in the folder that `resume()` returns.
        """
        self._hooks.before_commit.append(_checked("on_checkpoint", fn))
        return fn

    def on_commit(self, fn: _Hook) -> _Hook:
        """Call `fn(folder)` on rank 0 after each commit, for uploads. Usable as a decorator.

        It runs on a thread, and the folder is not pruned meanwhile. Its errors are only logged. A stop waits
        for it for a quarter of `lead_s`, and the next attempt repeats a call that was cut short.
        """
        self._hooks.after_commit.append(_checked("on_commit", fn))
        return fn

    def request_stop(self, reason: str = "", *, requeue: bool = True) -> None:
        """Ask all ranks to save and stop. Safe on any rank, on any thread, and in a signal handler."""
        what = f"request_stop({str(reason)[:200]!r})" if reason else "request_stop()"
        self._entered("request_stop()").notify(Notice(Cause.REQUESTED, what, requeue=bool(requeue)))

    def watch(self, *processes: Any) -> None:
        """Fail the job at once, by name, if one of these children dies abnormally before training ends.

        Each is a started `subprocess.Popen` or `multiprocessing.Process`, or a child's pid.
        """
        self._open("watch()").watch(processes)

    def _entered(self, what: str) -> Attempt:
        if self._attempt is None:
            raise PreemptError(
                f"guard.{what} needs a guard that is entered: `with preempt.Guard() as guard:`."
            )
        return self._attempt

    def _open(self, what: str) -> Attempt:
        attempt = self._entered(what)
        if attempt.phase is Phase.CLOSED:
            raise PreemptError(f"guard.{what} was called after the guard's block. Move it inside.")
        return attempt


def _checked(method: str, fn: _Hook) -> _Hook:
    if not callable(fn):
        raise ConfigError(f"{method}({fn!r}): that is not callable. Give a function of one folder.")
    return fn


def attempt_of(guard: Guard) -> Attempt:
    """For adapters: the interface behind an open guard."""
    return guard._open("resume()")
