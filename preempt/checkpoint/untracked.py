"""Notices optimizers and trained weights that no checkpoint holds, and a resume that has dropped them.

torch tells us of every optimizer's step. One that carries something over a safe point has work to lose, and
is called lasting. One that an inner loop makes anew, or resets, in each step is not. If a lasting optimizer
or its weights are not among the tracked objects, a warning names it.

That alone is no error, since the script may save them by itself in any way. So each checkpoint gets a note
with a few sums of their values, then and at the start of training. An optimizer's sums before its first step
after a resume show whether anything has put the work back. Optimizers are known only by class and size, so
the error waits until that one has proved lasting, or until the next save.
"""

from __future__ import annotations

import contextlib
import gc
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from preempt._log import log
from preempt.checkpoint import sums
from preempt.checkpoint.kinds import Stateful, listed
from preempt.checkpoint.optimizers import parameters_of
from preempt.checkpoint.state import Tracked
from preempt.checkpoint.sums import Loss, Sums
from preempt.checkpoint.wrappers import Framework
from preempt.errors import CheckpointError

Note = dict[str, Any]
"""An optimizer's `name`, its `loose` weights, whether it is `lasting`, and sums: `start` and `saved`."""

_SHORT_LIVED = 3  # Once this many steps have each made an optimizer of one name, the next ones get no sums.
_MOST_WARNINGS = 5  # A script may have an optimizer for each parameter.


@dataclass
class _Watched:
    name: str
    first_step: int
    next_look: float
    """The step at which to see whether it has become lasting."""
    first: Sums | None
    """Before its first step in this attempt."""
    copies: set[int]
    """The weights that were copies of tracked ones then."""
    start: Sums
    """Before its first step in the whole run."""
    spans_steps: bool = False
    lasting: bool = False


class OptimizerWatch:
    """For the thread that trains. It calls `fail` with the error for dropped work, before it raises that."""

    _hook: ClassVar[RemovableHandle | None] = None  # Guards do not nest.

    def __init__(
        self,
        steps: Callable[[], int],
        is_followed: Callable[[], bool],
        fail: Callable[[CheckpointError], None],
    ) -> None:
        """`is_followed` says whether the script has asked the guard where to go on."""
        self._steps, self._is_followed, self._fail = steps, is_followed, fail
        self._seen: weakref.WeakKeyDictionary[Optimizer, _Watched] = weakref.WeakKeyDictionary()
        self._made_in: defaultdict[str, set[int]] = defaultdict(set)  # By name, since one spanned two steps.
        self._notes: list[Note] = []  # From the checkpoint, and not yet matched with an optimizer.
        self._suspected: list[tuple[Note, Loss]] = []
        self._explained: set[str] = set()  # The names that need no warning, or no further one.
        self._items: list[Stateful] = []
        self._hooks: Sequence[Any] = ()
        self._rank = self._warnings = 0
        self._resized = self._has_trained = False

    def start(self) -> None:
        self.stop()
        # It stays, for optimizers that join later. Removing it would also recompile a compiled step.
        OptimizerWatch._hook = register_optimizer_step_pre_hook(self._before_step)

    def stop(self) -> None:
        if OptimizerWatch._hook is not None:
            OptimizerWatch._hook.remove()
        OptimizerWatch._hook, self._notes, self._suspected = None, [], []
        self._seen.clear()

    def resume(
        self, tracked: Tracked, hooks: Sequence[Any], notes: list[Note], *, rank: int, resized: bool
    ) -> None:
        """`hooks` is the guard's own list, which may yet grow."""
        self._items, self._hooks, self._rank, self._resized = [*tracked.items.values()], hooks, rank, resized
        self._notes = list(notes) if OptimizerWatch._hook else []
        # With no call of resume(), the first step comes before this. Any other step so far was a warm-up.
        if self._items or not self._steps():
            self._seen.clear()
        self._has_trained = bool(self._seen)
        for seen in list(self._seen.values()):
            self._match(seen)

    def weights(self) -> list[tuple[str, torch.Tensor]]:
        """Those of all the optimizers that are in use, tracked or not."""
        last = self._steps() - 1
        used = [
            (each, seen) for each, seen in self._seen.items() if seen.spans_steps or seen.first_step >= last
        ]
        return [pair for each, seen in used for pair in parameters_of(each, seen.name)]

    @contextlib.contextmanager
    def saving(self, *, final: bool) -> Iterator[list[Note]]:
        """Around a save. Yields the notes for it, and then warns of optimizers that nothing has asked."""
        self._check_unmatched_notes(final=final)
        notes = [note for note in self._notes if note["lasting"] or not self._has_trained]
        unasked: dict[Optimizer, Note] = {}

        def on_state_dict(optimizer: Optimizer) -> None:
            note = unasked.pop(optimizer, None)
            if (
                note and self._has_framework and "weights" not in note["saved"]
            ):  # It will load the state, too.
                notes.remove(note)

        with contextlib.ExitStack() as undo:
            # A framework may save on rank 0 alone.
            for optimizer, seen in () if self._has_framework and self._rank else list(self._seen.items()):
                if seen.start:
                    unasked[optimizer] = self._note(optimizer, seen)
                    notes.append(unasked[optimizer])
                    undo.callback(optimizer.register_state_dict_pre_hook(on_state_dict).remove)
                if seen.start and not seen.lasting:  # Its weights may have been frozen until now.
                    seen.next_look = min(seen.next_look, self._steps())
            yield notes
        for optimizer, note in unasked.items():
            has_own_way = type(optimizer).state_dict is not Optimizer.state_dict
            if note["lasting"] and note["saved"].get("state") and not has_own_way:
                self._warn(note["name"], state=True, weights={})

    def _note(self, optimizer: Optimizer, seen: _Watched) -> Note:
        loose = self._loose_weights(optimizer) if "weights" in seen.start else {}
        about = {"name": seen.name, "loose": self._describe(loose), "lasting": seen.lasting}
        return {**about, "start": seen.start, "saved": self._sums(optimizer, loose)}

    def _before_step(self, optimizer: Optimizer, _args: Any, _kwargs: Any) -> None:
        if torch.compiler.is_compiling():
            return
        seen = self._seen.get(optimizer)
        if seen is None:
            self._add(optimizer)
        elif self._steps() >= seen.next_look:
            self._look(optimizer, seen)

    def _add(self, optimizer: Optimizer) -> _Watched:
        name, step, self._has_trained = _name(optimizer), self._steps(), True
        made_in, first, copies = self._made_in[name], None, set[int]()
        if step in made_in or len(made_in) < _SHORT_LIVED:
            made_in.add(step)
            first, copies = self._sums_and_copies(optimizer)
        seen = self._seen[optimizer] = _Watched(name, step, step + 1, first, copies, first or {})
        self._match(seen)
        return seen

    def _look(self, optimizer: Optimizer, seen: _Watched) -> None:
        """At its first step after a safe point: see whether it has carried anything over."""
        self._made_in.pop(seen.name, None)
        seen.spans_steps, seen.next_look = True, math.inf
        if seen.first is None:
            self._add(optimizer).spans_steps = True
        if not seen.first or seen.lasting:
            return
        now, copies = self._sums_and_copies(optimizer)
        if not now.get("rates") and sums.without(now, copies) == sums.without(seen.first, seen.copies):
            seen.next_look = (
                2 * self._steps() - seen.first_step
            )  # Ever more seldom, so that it costs nothing.
            return
        seen.lasting = True
        if closest := self._closest(seen.name, sums.without(seen.first, seen.copies & copies)):
            self._claim(closest[0], seen)
            self._report(*closest)
        if self._has_framework:
            self._warn_if_beside_the_model(optimizer, seen.name)
        elif not self._hooks:  # What hooks save shows only once they run.
            self._warn_if_out_of_reach(optimizer, seen.name, now)

    # What the tracked objects hold.

    @property
    def _has_framework(self) -> bool:
        return any(isinstance(item, Framework) for item in self._items)

    @property
    def _fix(self) -> str:
        if self._has_framework:
            return "Make all trained weights parameters of the model, and give all optimizers to the trainer"
        return "Pass the model and the optimizer to guard.resume(), or save them in guard.on_checkpoint()"

    def _loose_weights(self, optimizer: Optimizer, *, or_unsure: bool = True) -> dict[int, torch.Tensor]:
        """By number, those in no tracked object, `or_unsure` ones in a module that picks what it saves."""
        is_unknown = self._has_framework and not any(item.weights() for item in self._items)
        if is_unknown or any(item.saves_weights_of(optimizer) for item in self._items):
            return {}
        loose = dict(enumerate(weight for _, weight in parameters_of(optimizer, "")))
        for item in sorted(self._items, key=lambda item: item.kind != "module"):
            if loose and item.kind != "optimizer" and not (or_unsure and item.picks_weights):
                held = {id(weight) for _, weight in item.weights()}
                loose = {number: weight for number, weight in loose.items() if id(weight) not in held}
        return loose

    def _sums(self, optimizer: Optimizer, loose: dict[int, torch.Tensor]) -> Sums:
        found: Sums = {}
        with contextlib.suppress(Exception), torch.no_grad():  # An odd optimizer must not cost the step.
            if not any(item.saves(optimizer) for item in self._items):
                found |= sums.of_state(optimizer)
            if loose:
                found["weights"] = {number: sums.of_tensor(weight) for number, weight in loose.items()}
        return found

    def _sums_and_copies(self, optimizer: Optimizer) -> tuple[Sums, set[int]]:
        loose = self._loose_weights(optimizer)
        found, own, shapes = self._sums(optimizer, loose), {*loose.values()}, {*map(_shape, loose.values())}
        tracked = (each for item in self._items if item.kind != "optimizer" for _, each in item.weights())
        with contextlib.suppress(Exception):
            if loose:
                return found, sums.copies(found, (w for w in tracked if _shape(w) in shapes and w not in own))
        return found, set()

    # Warnings.

    def _describe(self, weights: dict[int, torch.Tensor]) -> str:
        modules = [item for item in self._items if item.kind == "module"] if weights else []
        names = {id(weight): name for item in modules for name, weight in item.weights()}
        return listed(
            [names.get(id(each), f"parameter {n} of shape {_shape(each)}") for n, each in weights.items()], 3
        )

    def _warn_if_out_of_reach(self, optimizer: Optimizer, name: str, now: Sums) -> None:
        reachable = _reachable([item.obj for item in self._items])
        weights = {
            number: weight
            for number, weight in self._loose_weights(optimizer, or_unsure=False).items()
            if id(weight) not in reachable and (weight.requires_grad or weight.grad is not None)
        }
        state = bool(now.get("state") or now.get("rates")) and id(optimizer) not in reachable
        self._warn(name, state=state, weights=weights)

    def _warn_if_beside_the_model(self, optimizer: Optimizer, name: str) -> None:
        loose = self._loose_weights(optimizer)
        # An optimizer with only another module's parameters may be a callback's, which saves that module.
        is_apart = len(loose) == len(parameters_of(optimizer, ""))
        if not (is_apart and all(isinstance(weight, torch.nn.Parameter) for weight in loose.values())):
            self._warn(
                name, state=False, weights={n: each for n, each in loose.items() if each.requires_grad}
            )

    def _warn(self, name: str, *, state: bool, weights: dict[int, torch.Tensor]) -> None:
        lost = [f"the state of {name}"] if state else []
        if weights:
            lost.append(f"weights that {'it' if state else name} trains ({self._describe(weights)})")
        if lost and name not in self._explained and self._warnings < _MOST_WARNINGS and self._rank == 0:
            self._explained.add(name)
            self._warnings += 1
            log.warning(
                "no checkpoint holds %s. Unless the script restores that by itself, a resume will be "
                "refused. %s.",
                " or ".join(lost),
                self._fix,
            )

    # After a resume.

    def _loss(self, note: Note, live: Sums) -> Loss:
        if self._resized:  # A rank now has another part of a sharded weight.
            live = {**live, "weights": {}}
        return sums.loss(note["start"], note["saved"], live, by_rates=not self._hooks)

    def _closest(self, name: str, live: Sums) -> tuple[Note, Loss] | None:
        """Twins have one name, as the two halves of a GAN may."""
        alike = [note for note in self._notes if note["name"] == name]
        return min(((note, self._loss(note, live)) for note in alike), key=lambda pair: pair[1], default=None)

    def _claim(self, note: Note, seen: _Watched) -> None:
        self._notes = [each for each in self._notes if each is not note]
        self._suspected = [pair for pair in self._suspected if pair[0] is not note]
        seen.start = note["start"]

    def _match(self, seen: _Watched) -> None:
        """At an optimizer's first step, when it may yet turn out to be another than the note's."""
        if not (seen.first and (closest := self._closest(seen.name, seen.first))):
            return
        note, loss = closest
        if loss.is_none and note["saved"].keys() == seen.first.keys():
            self._claim(note, seen)
            if note["lasting"]:
                seen.lasting = True
                self._explained.add(seen.name)
        elif note["lasting"] and (loss.state or loss.weights):
            self._suspected.append(closest)

    def _check_unmatched_notes(self, *, final: bool) -> None:
        """Their optimizers may have had one step since the resume, or none, and training may be over."""
        suspected, self._suspected = self._suspected, []
        idle = [note for note in self._notes if final and note["lasting"] and "weights" in note["saved"]]
        if not (suspected or idle):
            return
        waiting = defaultdict(list)
        for each in gc.get_objects():
            if issubclass(type(each), Optimizer) and "param_groups" in vars(each) and each not in self._seen:
                waiting[_name(each)].append(self._sums(each, self._loose_weights(each)))
        for note, loss in suspected:
            alike = [live for live in waiting[note["name"]] if live.keys() == note["saved"].keys()]
            if not any(self._loss(note, live).is_none for live in alike):
                self._report(note, loss)
        for note in idle:
            alike = [{"weights": live["weights"]} for live in waiting[note["name"]] if "weights" in live]
            if alike:
                loss = min(self._loss(note, live) for live in alike)
                # Where others have trained on, these weights may belong to a stage that is over.
                self._report(note, Loss(False, False, loss.distance) if self._has_trained else loss)

    def _report(self, note: Note, loss: Loss) -> None:
        name, weights = note["name"], f"weights that {note['name']} trained ({note['loose']})"
        if dropped := [f"the state of {name}"] * loss.state + [weights] * loss.weights:
            # Such a script may save by itself, and have been stopped before it first did. It starts over.
            if not (self._items or self._hooks or self._is_followed()):
                self._explained.add(name)
                log.warning("training starts over, without %s. %s.", " or ".join(dropped), self._fix)
                return
            other_way = (
                " A script with its own checkpoints calls guard.should_stop() in place of guard.step()."
            )
            error = CheckpointError(
                f"the run has resumed without {', and without '.join(dropped)}, which its checkpoint "
                f"does not hold. {self._fix}, and start a new run in another dir."
                + other_way
                * (not self._has_framework)
            )
            self._fail(error)
            raise error
        if loss.distance and not self._hooks and self._rank == 0:
            self._explained.add(name)
            log.warning(
                "%s are not what they were at the last save, so the run may differ. %s.", weights, self._fix
            )


def _shape(weight: torch.Tensor) -> tuple[int, ...]:
    return (0,) if torch.nn.parameter.is_lazy(weight) else tuple(weight.shape)


def _name(optimizer: Optimizer) -> str:
    size = sum(math.prod(_shape(weight)) for _, weight in parameters_of(optimizer, ""))
    return f"the {type(optimizer).__name__} over {size:,} parameters"


def _reachable(objects: list[Any]) -> set[int]:
    """The ids of what the tracked objects refer to, a few levels down, and so might save."""
    found: set[int] = set()
    for _ in range(4):
        inner: list[Any] = []
        for obj in objects:
            if id(obj) in found or isinstance(obj, torch.optim.lr_scheduler.LRScheduler):
                continue
            found.add(id(obj))
            if isinstance(obj, torch.nn.Module):
                found.update(map(id, obj.parameters()))
            if isinstance(obj, dict | list | tuple):
                inner += list(obj.values() if isinstance(obj, dict) else obj)[:1000]
            elif not isinstance(obj, torch.Tensor):
                own = getattr(obj, "__dict__", {})
                inner += [
                    value
                    for key, value in own.items()
                    if not (isinstance(obj, Optimizer) and key in ("state", "param_groups"))
                ]
        objects = inner
    return found
