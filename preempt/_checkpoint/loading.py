"""Reads one rank's state from a verified checkpoint, and fits it to the tracked objects.

Reading and checking come first, on all ranks, and change nothing. So a checkpoint that does not fit leaves no
object half loaded. After a change of the world size a rank starts from rank 0's state, and DTensors are read
in the layout that the live tensors have now.

The data of large tensors stays in the files until an object is filled. It then goes straight into the live
tensors, where the object would have copied it there anyway, so a resume needs no second copy of the state.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from pathlib import Path
from typing import Any

import torch

from preempt._checkpoint import sharded, stored, tree
from preempt._checkpoint.codec import Encoder, Sharded, decode, is_any_tensor, is_dtensor
from preempt._checkpoint.collective import describe
from preempt._checkpoint.comparison import mismatches, summarized
from preempt._checkpoint.contents import Contents
from preempt._checkpoint.digests import is_dense
from preempt._checkpoint.kinds import Stateful, Tensors, listed
from preempt._checkpoint.manifest import Manifest
from preempt._checkpoint.packing import Packed
from preempt._checkpoint.refill import Uses, address, is_sole_owner
from preempt._checkpoint.state import Tracked
from preempt._checkpoint.stored import CPU, is_stored
from preempt._torch import rank_device
from preempt.errors import CheckpointError

_LARGE = 1 << 20


class Load:
    """Construction reads and checks, and changes nothing. `apply` fills the objects, and `verify` looks."""

    def __init__(self, path: Path, manifest: Manifest, tracked: Tracked, rank: int, size: int) -> None:
        self._path, self._tracked, self._rank = path, tracked, rank
        self._old_size, self._resized = manifest.world_size, manifest.world_size != size
        self._contents, self._old_rank = Contents(path, manifest), 0 if self._resized else rank
        with contextlib.closing(self._contents):
            self._own = self._contents.of_rank(self._old_rank)
            self.private = decode(self._own["private"])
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
        self._contents.close()

    def _find(self, name: str, item: Stateful) -> tuple[Any, dict[str, Any]]:
        rank, notes = self._old_rank, self._own["notes"][name]
        if notes["partitioned"] and (self._resized or not item.partitioned):
            return item.part_of(self._contents.merged_state(name)), notes
        if name in self._own["objects"] or name in self._tracked.per_rank or name in self._tracked.extras:
            rank = self._rank % self._old_size
        return self._contents.state(name, rank), self._contents.of_rank(rank)["notes"][name]

    def apply(self, spare: int) -> None:
        """`spare` is the memory that this rank may take for a copy of one object's state."""
        uses = Uses()
        # All at once, so that no two of their objects can have the same id.
        uses.count_in([item.peek() for item in self._tracked.items.values()])
        try:
            for name in self._order():
                item, (state, notes) = self._items[name], self._states.pop(name)
                try:
                    self._load(item, state, notes, uses, spare)
                    item.read_files(self._path)
                except Exception as error:
                    raise CheckpointError(f"{name} refused its state: {describe(error)}") from error
        finally:
            self._contents.close()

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

    def _load(self, item: Stateful, saved: Any, notes: dict[str, Any], uses: Uses, spare: int) -> None:
        leaves = tree.find(saved, lambda leaf: type(leaf) is Packed or is_any_tensor(leaf))
        live = _live_tensors(item) if any(map(is_any_tensor, leaves.values())) else {}

        has_packed = Packed in map(type, leaves.values())
        # Our own code fills a dict, so its long containers are not worth packing again for a comparison.
        is_checked = item.shows_what_it_loaded and not (has_packed and item.kind == "dict")

        def load_with(targets: Tensors) -> None:
            read = {
                keys: self._read(item, keys, leaf, notes, live, targets.get(keys))
                for keys, leaf in leaves.items()
            }
            if is_checked:
                self._loaded[item.name] = summarized(saved, read, read if item.keeps_what_it_loads else ())
            item.put(decode(tree.replace(saved, read)), notes, uses)

        targets = item.overwritten(live, uses)
        if has_packed:
            item.make_room(notes, uses)
        may_lack_room = item.kind in ("object", "module")
        if may_lack_room and _bytes([leaves[keys] for keys in leaves.keys() - targets]) > max(spare, _LARGE):
            # We do not know what its own code does with a state that is made of its own tensors. So we look.
            load_with({keys: each for keys, each in live.items() if is_sole_owner(each, uses)} | targets)
            if not any(self._mismatches(item)):
                return
        load_with(targets)

    def verify(self) -> list[str]:
        """A few keys of each object whose live value is not the saved one. Collective if `state_dict` is."""
        with contextlib.closing(self._contents):
            found = [key for item in self._tracked.items.values() for key in self._mismatches(item)]
        self._loaded.clear()
        return found

    def _mismatches(self, item: Stateful) -> list[str]:
        if item.name not in self._loaded:
            return []
        try:
            saved, live = self._loaded[item.name], item.get()
            if item.kind == "module":  # `check` lets other keys pass only if a hook may rename them.
                saved = {key: value for key, value in saved.items() if key in live}
            return list(itertools.islice(mismatches(item.name, saved, live, item.open_levels), 3))
        except CheckpointError:  # No later save could hold this state.
            raise
        except Exception as error:
            return [f"{item.name} (whose state cannot be taken now: {describe(error)})"]

    @functools.cached_property
    def _mesh(self) -> Any:
        """A mesh for DTensors that have no live counterpart, if this job shards anything."""
        for item in self._tracked.items.values():
            for tensor in filter(is_dtensor, _live_tensors(item).values()):
                return tensor.device_mesh
        return None

    def _read(
        self, item: Stateful, keys: tree.Keys, leaf: Any, notes: dict[str, Any], live: Tensors, target: Any
    ) -> Any:
        """A leaf with its data, on its device, and sharded like the live one. It may be the `target`."""
        if type(leaf) is Packed:
            return leaf.in_memory()
        model = item.counterpart(keys, live)
        if target is not None and (target.shape, target.dtype) != (leaf.shape, leaf.dtype):
            target = None
        if type(leaf) is Sharded:
            return self._read_sharded(leaf, model, is_in_place=item.fills_in_place or _has_data(target))
        # An optimizer's step count stays whole, even beside a parameter without dimensions.
        if is_dtensor(model) and model.shape == leaf.shape and (leaf.shape or keys in live):
            return sharded.split(stored.read(leaf), model)
        if is_stored(leaf) and target is not None and is_dense(target):
            leaf.read_into(target)
            return target
        return stored.read(leaf, _device_of(item, keys, notes))

    def _read_sharded(self, saved: Sharded, model: Any, *, is_in_place: bool) -> Any:
        if model is None or model.shape != saved.shape:  # Such as an optimizer's statistics for each row.
            mesh = self._mesh if model is None else getattr(model, "device_mesh", None)
            target = sharded.blank(saved, mesh)
        else:
            shard = None if self._resized else self._own.get("shards", {}).get(saved.key)
            if shard is not None and is_dtensor(model) and sharded.fits(shard, saved, model):
                return sharded.around(shard, model)
            if not is_in_place:
                target = torch.empty_like(model, dtype=saved.dtype)
            else:
                target = model.detach() if model.requires_grad else model
        self._contents.fill(target, saved, self._old_rank)
        return target


def _has_data(target: Any) -> bool:
    return target is not None and address(target) != 0


def _bytes(state: Any) -> int:
    """Of the tensors that have yet to be read."""
    return sum(tensor.nbytes for tensor in tree.find(state, is_stored).values())


def _live_tensors(item: Stateful) -> Tensors:
    """An object's tensors, under the keys that they have in its encoded state."""
    encoder = Encoder()
    found = tree.find(encoder.encode(item.name, item.peek(), item.open_levels), is_any_tensor)
    return {keys: encoder.sharded[t.key] if type(t) is Sharded else t for keys, t in found.items()}


def _device_of(item: Stateful, keys: tree.Keys, notes: dict[str, Any]) -> torch.device:
    if kind := notes["devices"].get(keys):
        return rank_device.at(kind, notes.get("device_distances", {}).get(keys, 0))
    return item.home(keys) or CPU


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
