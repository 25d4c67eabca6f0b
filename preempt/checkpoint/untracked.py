"""Notices optimizers and trained weights that no checkpoint holds, and a resume that has dropped them.

torch tells us of every optimizer's step. One that steps on both sides of a safe point has work to lose. If
it or its weights are not among the tracked objects, a warning names it.

That alone is no error, since the script may save them by itself in any way. So each checkpoint gets a note
with a few sums of their values, then and at the start of training. At the optimizer's first step after a
resume, its sums show whether anything has put the work back.
"""

from __future__ import annotations

import contextlib
import gc
import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from preempt._log import log
from preempt.checkpoint import tree
from preempt.checkpoint.kinds import Stateful, listed, parameters_of
from preempt.checkpoint.marks import Deferred
from preempt.checkpoint.state import Tracked
from preempt.checkpoint.weights import local_data
from preempt.errors import CheckpointError

Sums = dict[str, Any]
"""Of an optimizer's `state`, of the `rates` that a scheduler sets, and of its `weights` by number."""
Note = dict[str, Any]
"""An optimizer's `name`, its `loose` weights, whether it is `lasting`, and sums: `start` and `saved`."""

_DROPPED = 0.8  # Weights that are this share of training's distance away from the saved ones were not loaded.
_SHORT_LIVED = 3  # After this many optimizers of one name in one step each, further ones are not looked at.
_FIX = "Pass the model and the optimizer to guard.resume(), or save them in guard.on_checkpoint()"


@dataclass
class _Seen:
    name: str
    first_step: int
    first: Sums
    """Before its first step in this attempt."""
    start: Sums
    """The same for the whole run."""
    lasting: bool = False
    """It has stepped on both sides of a safe point, unlike one that an inner loop makes and drops."""
    warned: bool = False
    dropped: list[str] = field(default_factory=list)


class OptimizerWatch:
    """For the thread that trains. It calls `fail` with the error for dropped work, before it raises that."""

    _hook: ClassVar[RemovableHandle | None] = None  # Guards do not nest.

    def __init__(self, steps: Callable[[], int], fail: Callable[[CheckpointError], None]) -> None:
        self._steps, self._fail = steps, fail
        self._seen: weakref.WeakKeyDictionary[Optimizer, _Seen] = weakref.WeakKeyDictionary()
        self._brief: Counter[str] = Counter()  # By name, the optimizers that have not proved lasting.
        self._notes: list[Note] = []  # From the checkpoint, for optimizers that have not stepped since.
        self._items: list[Stateful] = []
        self._hooks: Sequence[Any] = ()
        self._rank, self._resized = 0, False

    def start(self) -> None:
        self.stop()
        # It stays, for optimizers that join later. Removing it would also recompile a compiled step.
        OptimizerWatch._hook = register_optimizer_step_pre_hook(self._before_step)

    def stop(self) -> None:
        if OptimizerWatch._hook is not None:
            OptimizerWatch._hook.remove()
        OptimizerWatch._hook, self._notes = None, []
        self._seen.clear()

    def resume(
        self, tracked: Tracked, hooks: Sequence[Any], notes: list[Note], *, rank: int, resized: bool
    ) -> None:
        """`hooks` is the guard's own list, which may yet grow."""
        self._items, self._hooks, self._rank, self._resized = [*tracked.items.values()], hooks, rank, resized
        self._notes = list(notes) if OptimizerWatch._hook else []
        if self._items or hooks:  # Any step so far was a warm-up.
            self._seen.clear()
        for seen in list(self._seen.values()):  # With no call of resume(), the first step comes before this.
            seen.first_step = -1
            self._compare(seen)

    def weights(self) -> list[tuple[str, torch.Tensor]]:
        """Those of all the optimizers that are in use, tracked or not."""
        lasting = [(each, seen) for each, seen in self._seen.items() if seen.lasting]
        return [pair for each, seen in lasting for pair in parameters_of(each, seen.name)]

    @contextlib.contextmanager
    def saving(self, *, final: bool) -> Iterator[list[Note]]:
        """Around a save. Yields the notes for it, and then warns of optimizers that nothing has asked."""
        if final and self._notes:
            self._compare_idle_optimizers()
        notes, unasked = list(self._notes), dict[Optimizer, Note]()

        def on_state_dict(optimizer: Optimizer) -> None:
            if (note := unasked.pop(optimizer, None)) and self._has_framework:  # Which will load it, too.
                notes.remove(note)

        with contextlib.ExitStack() as undo:
            # A framework may save on rank 0 alone.
            for optimizer, seen in () if self._has_framework and self._rank else list(self._seen.items()):
                if seen.start:
                    unasked[optimizer] = self._note(optimizer, seen)
                    notes.append(unasked[optimizer])
                    undo.callback(optimizer.register_state_dict_pre_hook(on_state_dict).remove)
            yield notes
        for optimizer, note in unasked.items():
            has_own_way = type(optimizer).state_dict is not Optimizer.state_dict
            if note["lasting"] and note["saved"].get("state") and not has_own_way:
                self._warn(self._seen[optimizer], state=True, weights={})

    def _note(self, optimizer: Optimizer, seen: _Seen) -> Note:
        loose = self._loose_weights(optimizer, or_unsure=True) if "weights" in seen.start else {}
        about = {"name": seen.name, "loose": self._describe(loose), "lasting": seen.lasting}
        return {**about, "start": seen.start, "saved": self._sums(optimizer, loose)}

    def _before_step(self, optimizer: Optimizer, _args: Any, _kwargs: Any) -> None:
        if torch.compiler.is_compiling():
            return
        seen = self._seen.get(optimizer)
        if seen is None:
            self._compare(self._add(optimizer))
        elif not seen.lasting and self._steps() != seen.first_step:
            seen.lasting = True
            self._brief[seen.name] -= 1
            self._raise_if_dropped(seen)
            if seen.start and not self._hooks:  # What hooks save shows only once they run.
                self._warn_if_out_of_reach(optimizer, seen)

    def _add(self, optimizer: Optimizer) -> _Seen:
        name, sums = _name(optimizer), {}
        alive = sum(seen.name == name and not seen.lasting for seen in self._seen.values())
        if self._brief[name] - alive < _SHORT_LIVED:
            sums = self._sums(optimizer, self._loose_weights(optimizer, or_unsure=True))
        self._brief[name] += 1
        seen = self._seen[optimizer] = _Seen(name, self._steps(), sums, sums)
        return seen

    # What the tracked objects hold.

    @property
    def _has_framework(self) -> bool:
        return any(isinstance(item.obj, Deferred) for item in self._items)

    def _loose_weights(self, optimizer: Optimizer, *, or_unsure: bool) -> dict[int, torch.Tensor]:
        """By number, those in no tracked object, `or_unsure` ones in a module that picks what it saves."""
        if self._has_framework or any(item.saves_weights_of(optimizer) for item in self._items):
            return {}
        loose = dict(enumerate(weight for _, weight in parameters_of(optimizer, "")))
        for item in sorted(self._items, key=lambda item: item.kind != "module"):
            if loose and item.kind != "optimizer" and not (or_unsure and item.picks_weights):
                held = {id(weight) for _, weight in item.weights()}
                loose = {number: weight for number, weight in loose.items() if id(weight) not in held}
        return loose

    def _sums(self, optimizer: Optimizer, loose: dict[int, torch.Tensor]) -> Sums:
        sums: Sums = {}
        with contextlib.suppress(Exception), torch.no_grad():  # An odd optimizer must not cost the step.
            if not any(item.saves(optimizer) for item in self._items):
                sums["state"] = _sums_of_state(optimizer)
                sums["rates"] = [float(each["lr"]) for each in optimizer.param_groups if "initial_lr" in each]
            if loose:
                sums["weights"] = {number: _sums_of(weight) for number, weight in loose.items()}
        return sums

    # Warnings.

    def _describe(self, weights: dict[int, torch.Tensor]) -> str:
        modules = [item for item in self._items if item.kind == "module"] if weights else []
        names = {id(weight): name for item in modules for name, weight in item.weights()}
        return listed(
            [names.get(id(each), f"parameter {n} of shape {_shape(each)}") for n, each in weights.items()], 3
        )

    def _warn_if_out_of_reach(self, optimizer: Optimizer, seen: _Seen) -> None:
        reachable, sums = _reachable([item.obj for item in self._items]), self._sums(optimizer, {})
        weights = {
            number: weight
            for number, weight in self._loose_weights(optimizer, or_unsure=False).items()
            if id(weight) not in reachable and (weight.requires_grad or weight.grad is not None)
        }
        state = bool(sums.get("state") or sums.get("rates")) and id(optimizer) not in reachable
        self._warn(seen, state=state, weights=weights)

    def _warn(self, seen: _Seen, *, state: bool, weights: dict[int, torch.Tensor]) -> None:
        lost = [f"the state of {seen.name}"] if state else []
        if weights:
            lost.append(f"weights that {'it' if state else seen.name} trains ({self._describe(weights)})")
        if lost and not seen.warned and self._rank == 0:
            seen.warned = True
            log.warning(
                "no checkpoint holds %s. Unless the script restores that by itself, a resume will be "
                "refused. %s.",
                " or ".join(lost),
                _FIX,
            )

    # After a resume.

    def _compare(self, seen: _Seen) -> None:
        notes, first = [note for note in self._notes if note["name"] == seen.name], seen.first
        if not notes or not first:
            return
        note = min(notes, key=lambda note: _distances(note, first)[0])  # Twins have one name.
        self._notes.remove(note)
        seen.start, saved = note["start"], note["saved"]
        # The rates may well be back at their start, so they count only where nothing else can tell.
        key = "state" if self._hooks or saved.get("state") else "rates"
        if key in first and first[key] == seen.start.get(key) != saved.get(key, first[key]):
            seen.dropped.append(f"the state of {seen.name}")
        # With another world size, a rank has another part of a sharded weight.
        left, trained = (0.0, 0.0) if self._resized else _distances(note, first)
        if left and left >= _DROPPED * trained:
            seen.dropped.append(f"weights that {seen.name} trained ({note['loose']})")
        elif left and not self._hooks and self._rank == 0:
            log.warning(
                "weights that %s trains (%s) are not what they were at the last save, so the run is no "
                "longer exact. %s.",
                seen.name,
                note["loose"],
                _FIX,
            )
        if note["lasting"]:  # Else it may be made anew in each step, as its second step will show.
            self._raise_if_dropped(seen)

    def _compare_idle_optimizers(self) -> None:
        """Training may have had no step left for them, and would end with untrained weights."""
        names = {note["name"] for note in self._notes if note["lasting"] and "weights" in note["saved"]}
        for each in gc.get_objects() if names else ():
            is_optimizer = issubclass(type(each), Optimizer) and "param_groups" in vars(each)
            if is_optimizer and each not in self._seen and (name := _name(each)) in names:
                sums = self._sums(each, self._loose_weights(each, or_unsure=True))
                self._compare(_Seen(name, -1, {"weights": sums.get("weights", {})}, {}))

    def _raise_if_dropped(self, seen: _Seen) -> None:
        if seen.dropped:
            error = CheckpointError(
                f"the run has resumed without {', and without '.join(seen.dropped)}, which its checkpoint "
                f"does not hold. {_FIX}, and start a new run in another dir. A script that keeps its own "
                "checkpoints calls guard.should_stop() in place of guard.step()."
            )
            self._fail(error)
            raise error


def _shape(weight: torch.Tensor) -> tuple[int, ...]:
    return (0,) if torch.nn.parameter.is_lazy(weight) else tuple(weight.shape)


def _name(optimizer: Optimizer) -> str:
    size = sum(math.prod(_shape(weight)) for _, weight in parameters_of(optimizer, ""))
    return f"the {type(optimizer).__name__} over {size:,} parameters"


def _sums_of(tensor: torch.Tensor) -> list[float]:
    """Of up to 16 stretches. Their distance from another tensor's is about that between the tensors."""
    sums = []
    for data in local_data(tensor):
        count = min(16, data.numel())
        rows = data.reshape(-1)[: data.numel() // count * count].view(count, -1)
        sums += rows.sum(1, dtype=torch.float32).nan_to_num().tolist()
    return sums


def _sums_of_state(optimizer: Optimizer) -> list[float]:
    values = (value for state in list(optimizer.state.values())[:4] for _, value in tree.leaves(state))
    sums = []
    for value in values:
        if isinstance(value, torch.Tensor):
            sums += _sums_of(value)
        elif isinstance(value, int | float):
            sums.append(value)
    return sums


def _distances(note: Note, live: Sums) -> tuple[float, float]:
    """For the weights that are not as they were saved: how far off they are, and were at the start."""
    left = trained = 0.0
    for number, saved in note["saved"].get("weights", {}).items():
        now, start = (sums.get("weights", {}).get(number, ()) for sums in (live, note["start"]))
        noise = 1e-6 * math.hypot(*saved)  # Another device adds in another order.
        if (
            len(now) == len(start) == len(saved)
            and min(math.dist(now, saved), math.dist(start, saved)) > noise
        ):
            left += math.dist(now, saved)
            trained += math.dist(start, saved)
    return left, trained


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
