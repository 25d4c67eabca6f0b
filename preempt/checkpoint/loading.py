"""Reads one rank's state from a verified checkpoint, and fits it to the tracked objects.

Reading and checking come first, on all ranks, and change nothing. So a checkpoint that does not fit leaves no
object half loaded. A rank's state is the shared file with its own differences put in. After a change of the
world size it starts from rank 0's, and DTensors are read in the layout that the live tensors have now.

The data of large tensors stays in the files until an object is filled. It then goes straight into the live
tensors, where the object would have copied it there anyway, so a resume needs no second copy of the state.
"""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import torch

from preempt import _device
from preempt.checkpoint import storage, tree
from preempt.checkpoint.codec import Encoder, Sharded, decode, expose, is_dtensor
from preempt.checkpoint.collective import describe
from preempt.checkpoint.comparison import mismatches, summarized
from preempt.checkpoint.digests import is_dense
from preempt.checkpoint.kinds import Stateful, Tensors, listed
from preempt.checkpoint.lazy_files import LazyFiles, is_stand_in
from preempt.checkpoint.manifest import STATE, Manifest, rank_file
from preempt.checkpoint.optimizers import merge
from preempt.checkpoint.refill import address, identities, is_sole_owner
from preempt.checkpoint.state import Tracked
from preempt.errors import CheckpointError

_LARGE = 1 << 20


class Load:
    """Construction reads and checks, and changes nothing. `apply` fills the objects, and `verify` looks."""

    def __init__(self, path: Path, manifest: Manifest, tracked: Tracked, rank: int, size: int) -> None:
        self._path, self._tracked, self._rank = path, tracked, rank
        self._old_size, self._resized = manifest.world_size, manifest.world_size != size
        self._files, self._contents = LazyFiles(), dict[str, Any]()
        self._own = self._open(rank_file(0 if self._resized else rank))
        self.private = decode(expose(self._files.read_all(self._own["private"])))
        self._files.close()
        self._states = {}
        self._loaded: dict[str, Any] = {}
        extras = {name: item for name, item in tracked.extras.items() if name in self._own["notes"]}
        self._items = tracked.items | extras
        for name, item in self._items.items():
            state, notes = self._find(name, item)
            if notes["kind"] != item.kind:
                raise CheckpointError(f"{name} is a {notes['kind']} in the checkpoint and a {item.kind} now")
            item.check(state, notes)
            self._states[name] = state, notes
        self._contents.clear()

    def _open(self, name: str) -> Any:
        if name not in self._contents:
            self._contents[name] = self._files.open(storage.require_name(self._path / name))
        return self._contents[name]

    def _find(self, name: str, item: Stateful) -> tuple[Any, dict[str, Any]]:
        own = self._own
        notes = own["notes"][name]
        if notes["partitioned"] and (self._resized or not item.partitioned):
            files = [self._open(rank_file(rank)) for rank in range(self._old_size)]
            return item.part_of(merge([expose(file["objects"][name]) for file in files])), notes
        is_per_rank = name in own["objects"] or name in self._tracked.per_rank or name in self._tracked.extras
        if self._resized and is_per_rank:
            own = self._open(rank_file(self._rank % self._old_size))
            notes = own["notes"][name]
        if name in own["objects"]:
            return expose(own["objects"][name]), notes
        return expose(tree.replace(self._open(STATE)[name], own["differences"].get(name, {}))), notes

    def apply(self, spare: int) -> None:
        """`spare` is the memory that this rank may take for a copy of one object's state."""
        uses = Counter[Hashable]()
        for item in self._tracked.items.values():
            uses.update(identities(item.peek()))
        try:
            for name in self._order():
                item, (state, notes) = self._items[name], self._states.pop(name)
                try:
                    self._load(item, state, notes, uses, spare)
                    item.read_files(self._path)
                except Exception as error:
                    raise CheckpointError(f"{name} refused its state: {describe(error)}") from error
        finally:
            self._files.close()

    def _order(self) -> list[str]:
        """Modules first, whatever the order in `resume()`: loading gives lazy parameters their shapes.

        An object with large tensors needs a copy of them, so it comes while no optimizer has its moments.
        """

        def place(name: str) -> int:
            item = self._items[name]
            if name in self._tracked.extras:
                return 3
            is_copied = item.kind == "object" and _bytes(self._states[name][0]) > _LARGE
            return 0 if item.kind == "module" else 1 if is_copied and not self._wraps_optimizer(item) else 2

        return sorted(self._states, key=place)

    @staticmethod
    def _wraps_optimizer(item: Stateful) -> bool:
        held = getattr(item.obj, "__dict__", {}).values()
        return any(isinstance(value, torch.optim.Optimizer) for value in held)

    def _load(
        self, item: Stateful, saved: Any, notes: dict[str, Any], uses: Counter[Hashable], spare: int
    ) -> None:
        has_tensors = bool(tree.find(saved, _is_tensor))
        live = _live_tensors(item) if has_tensors else {}
        targets = item.overwritten(live, uses)
        copied = {keys: t for keys, t in tree.find(saved, is_stand_in).items() if keys not in targets}
        if item.kind in ("object", "module") and _bytes(copied) > max(spare, _LARGE):
            # We do not know what its own code does with a state that is made of its own tensors. So we look.
            owned = {keys: tensor for keys, tensor in live.items() if is_sole_owner(tensor, uses)}
            self._load_with(item, saved, notes, live, owned | targets)
            if not any(self._mismatches(item)):
                return
        self._load_with(item, saved, notes, live, targets)

    def _load_with(
        self, item: Stateful, saved: Any, notes: dict[str, Any], live: Tensors, targets: Tensors
    ) -> None:
        state = self._with_tensors(item, saved, notes, live, targets)
        kept = tree.find(state, torch.is_tensor) if item.keeps_what_it_loads else ()
        self._loaded[item.name] = summarized(state, kept) if item.shows_what_it_loaded else None
        item.load(decode(state), notes)

    def verify(self) -> list[str]:
        """A few keys of each object whose live value is not the saved one. Collective if `state_dict` is."""
        found = [key for item in self._tracked.items.values() for key in self._mismatches(item)]
        self._loaded.clear()
        return found

    def _mismatches(self, item: Stateful) -> list[str]:
        if not item.shows_what_it_loaded:
            return []
        try:
            saved, live = self._loaded[item.name], item.get()
            if item.kind == "module":  # `check` lets other keys pass only if a hook may rename them.
                saved = {key: value for key, value in saved.items() if key in live}
            return list(itertools.islice(mismatches(item.name, saved, live), 3))
        except Exception as error:
            return [f"{item.name} (whose state cannot be taken now: {describe(error)})"]

    @functools.cached_property
    def _mesh(self) -> Any:
        """A mesh for DTensors that have no live counterpart, if this job shards anything."""
        for item in self._tracked.items.values():
            for tensor in filter(is_dtensor, _live_tensors(item).values()):
                return tensor.device_mesh
        return None

    def _with_tensors(
        self, item: Stateful, state: Any, notes: dict[str, Any], live: Tensors, targets: Tensors
    ) -> Any:
        """`state` with its tensors read, on their devices, and sharded like the live ones."""
        values, wanted = {}, {}
        for keys, leaf in tree.find(state, _is_tensor).items():
            model, target = item.counterpart(keys, live), targets.get(keys)
            if target is not None and (tuple(target.shape), target.dtype) != (tuple(leaf.shape), leaf.dtype):
                target = None
            same_shape = model is not None and tuple(model.shape) == tuple(leaf.shape)
            if not isinstance(leaf, Sharded):
                # An optimizer's step count stays whole, even beside a parameter without dimensions.
                if is_dtensor(model) and same_shape and (leaf.dim() or keys in live):
                    values[keys] = _sharded().split(self._files.read(leaf), model)
                elif is_stand_in(leaf) and target is not None and is_dense(target):
                    self._files.read_into(target, leaf)
                    values[keys] = target
                else:
                    values[keys] = self._files.read(leaf, _device_of(item, keys, notes))
                continue
            shard = None if self._resized else self._own.get("shards", {}).get(leaf.key)
            if shard is not None and same_shape and is_dtensor(model) and _sharded().fits(shard, leaf, model):
                values[keys] = _sharded().around(shard, model)
                continue
            if same_shape and (item.fills_in_place or (target is not None and address(target))):
                target = model.detach()
            elif same_shape:
                target = torch.empty_like(model, dtype=leaf.dtype)
            else:  # Such as an optimizer's statistics for each row.
                target = _sharded().blank(
                    leaf, self._mesh if model is None else getattr(model, "device_mesh", None)
                )
            values[keys] = wanted[leaf.key] = target
        if wanted:
            storage.retry(lambda: _sharded().load(dict(wanted), self._path))
        return tree.replace(state, values)


def _sharded() -> Any:
    from preempt.checkpoint import sharded

    return sharded


def _is_tensor(leaf: Any) -> bool:
    return isinstance(leaf, Sharded | torch.Tensor)


def _bytes(state: Any) -> int:
    """Of the tensors that have yet to be read."""
    return sum(tensor.nbytes for tensor in tree.find(state, is_stand_in).values())


def _live_tensors(item: Stateful) -> Tensors:
    """An object's tensors, under the keys that they have in its encoded state."""
    encoder = Encoder()
    found = tree.find(expose(encoder.encode(item.name, item.peek())), _is_tensor)
    return {keys: encoder.sharded[t.key] if isinstance(t, Sharded) else t for keys, t in found.items()}


def _device_of(item: Stateful, keys: tree.Keys, notes: dict[str, Any]) -> torch.device:
    if kind := notes["devices"].get(keys):
        return _device.at(kind, notes.get("device_distances", {}).get(keys, 0))
    return item.home(keys) or torch.device("cpu")


def check_names(saved: list[str], tracked: list[str]) -> None:
    problems = []
    if missing := [repr(name) for name in tracked if name not in saved]:
        problems.append(f"it has nothing for {listed(missing)}")
    if extra := [repr(name) for name in saved if name not in tracked]:
        problems.append(f"it holds {listed(extra)}, which resume() was not given")
    if problems:
        raise CheckpointError(
            f"{', and '.join(problems)}. Track what the run tracked ({', '.join(saved) or 'nothing'}), "
            "or start a new run in another dir."
        )
