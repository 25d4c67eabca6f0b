"""Loads one rank's state from a verified checkpoint into the tracked objects.

A load has three stages, and all ranks finish each stage before any begins the next:

1. Making a `Load` finds each object's saved state, and checks that it fits. This changes nothing, so a
   checkpoint that does not fit leaves no object half loaded.
2. `apply` fills the objects. The data of the tensors stays in the files until then. Where the object would
   only copy a value into a live tensor, we read it straight into that tensor. So a resume needs no memory for
   a second copy of the state.
3. `verify` takes each object's state again, and compares it with what was loaded.

If the world size has changed, each rank starts from rank 0's state, and DTensors are read in the sharding
that the live tensors have now. For a `per_rank` object, rank `r` gets the state of rank `r % old_size`.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from pathlib import Path
from typing import Any, NamedTuple

import torch

from preempt._base.log import listed
from preempt._checkpoint.collective import describe
from preempt._checkpoint.disk.manifest import Manifest
from preempt._checkpoint.encoding import tree
from preempt._checkpoint.encoding.codec import Encoder, ShardedRef, decode, is_any_tensor, is_dtensor
from preempt._checkpoint.encoding.digests import is_dense
from preempt._checkpoint.encoding.packing import Packed
from preempt._checkpoint.formats import sharded, stored
from preempt._checkpoint.formats.contents import Contents
from preempt._checkpoint.formats.stored import CPU, is_stored
from preempt._checkpoint.load.comparison import mismatches, summarize
from preempt._checkpoint.tracking.aliasing import UseCounts, can_overwrite, data_address
from preempt._checkpoint.tracking.handlers import Stateful, Tensors
from preempt._checkpoint.tracking.optimizers import optimizers_inside
from preempt._checkpoint.tracking.tracked import Tracked
from preempt._torch import rank_device
from preempt.errors import CheckpointError

_SMALL_COPY_BYTES = 1 << 20  # We assume that there is always memory for a copy of this size.
_MOST_MISMATCHES = 3  # That many keys of each object are named in the warning.


class _SavedObject(NamedTuple):
    """What the checkpoint has for one object."""

    state: Any
    """It is still encoded, and its tensors are still in the files."""
    notes: dict[str, Any]


class Load:
    """One rank's load of one checkpoint. `size` is the world size of this job.

    The constructor raises `CheckpointError` if the checkpoint does not fit the objects. It and the methods
    are collectives if the `state_dict` or the `load_state_dict` of any object is one.
    """

    def __init__(self, path: Path, manifest: Manifest, tracked: Tracked, rank: int, size: int) -> None:
        self._path = path
        self._tracked = tracked
        self._rank = rank
        self._old_size = manifest.world_size
        self._is_resized = manifest.world_size != size
        self._source_rank = 0 if self._is_resized else rank  # The rank whose file we start from.
        self._contents = Contents(path, manifest)
        with contextlib.closing(self._contents):
            self._own_file = self._contents.of_rank(self._source_rank)
            self.private = decode(self._own_file["private"])
            """The guard's own state that was saved beside the objects."""

        saved_extras = {
            name: each for name, each in tracked.extras.items() if name in self._own_file["notes"]
        }
        self._handlers = tracked.items | saved_extras
        self._saved: dict[str, _SavedObject] = {}  # `apply` takes each one out.
        self._summaries: dict[str, Any] = {}  # What each object was given, for `verify`.
        for name, handler in self._handlers.items():
            saved = self._find(name, handler)
            if saved.notes["kind"] != handler.kind:
                raise CheckpointError(
                    f"{name} is a {saved.notes['kind']} in the checkpoint and a {handler.kind} now"
                )
            handler.check(saved.state, saved.notes)
            self._saved[name] = saved
        self._contents.close()

    def _find(self, name: str, handler: Stateful) -> _SavedObject:
        """Return the state that this rank should get for an object."""
        notes = self._own_file["notes"][name]
        partitions_still_fit = handler.partitioned and not self._is_resized
        if notes["partitioned"] and not partitions_still_fit:
            return _SavedObject(handler.own_partition(self._contents.merged_state(name)), notes)
        was_per_rank = name in self._own_file["objects"]
        is_per_rank = name in self._tracked.per_rank or name in self._tracked.extras
        rank = self._source_rank
        if was_per_rank or is_per_rank:
            rank = self._rank % self._old_size
        return _SavedObject(self._contents.state(name, rank), self._contents.of_rank(rank)["notes"][name])

    # Filling the objects.

    def apply(self, spare: int) -> None:
        """Fill all objects. This rank may take `spare` bytes of memory for a copy of one object's state."""
        uses = UseCounts()
        # All states are alive at once here. Otherwise Python could give two of their containers the same id.
        uses.count_in([handler.peek() for handler in self._tracked.items.values()])
        try:
            for name in sorted(self._saved, key=self._turn):
                handler = self._handlers[name]
                saved = self._saved.pop(name)
                try:
                    self._load_object(handler, saved, uses, spare)
                    handler.read_files(self._path)
                except Exception as error:
                    raise CheckpointError(f"{name} refused its state: {describe(error)}") from error
        finally:
            self._contents.close()

    def _turn(self, name: str) -> int:
        """Return a key that sorts the objects for loading, whatever their order in `resume()`."""
        handler = self._handlers[name]
        if name in self._tracked.extras:
            return 3
        if handler.kind == "module":  # Loading gives lazy parameters the shapes that an optimizer needs.
            return 0
        # An object of an unknown class needs memory for a copy of its tensors. There is more of that before
        # the optimizers have got their moments. An object that has an optimizer inside waits with those.
        needs_large_copy = (
            handler.kind == "object" and _unread_bytes(self._saved[name].state) > _SMALL_COPY_BYTES
        )
        if needs_large_copy and not optimizers_inside(handler.obj):
            return 1
        return 2

    def _load_object(self, handler: Stateful, saved: _SavedObject, uses: UseCounts, spare: int) -> None:
        """Read one object's tensors and packed containers, and give the object its state."""
        leaves = tree.find(saved.state, lambda leaf: type(leaf) is Packed or is_any_tensor(leaf))
        live: Tensors = {}
        if any(map(is_any_tensor, leaves.values())):  # Otherwise we spare ourselves encoding the live state.
            live = _live_tensors(handler)
        has_packed = Packed in map(type, leaves.values())
        # Our own code fills a dict. Packing its long containers again for a comparison is not worth the time.
        is_dict_with_packed = has_packed and handler.kind == "dict"
        will_be_compared = handler.shows_what_it_loaded and not is_dict_with_packed

        def load_into(targets: Tensors) -> None:
            """Read all leaves, into the live tensors `targets` where possible, and load the state."""
            read = {
                keys: self._read_leaf(handler, keys, leaf, saved.notes, live, targets.get(keys))
                for keys, leaf in leaves.items()
            }
            if will_be_compared:
                summary = summarize(saved.state, read, keep_tensors=handler.keeps_loaded_tensors)
                self._summaries[handler.name] = summary
            handler.restore(decode(tree.replace(saved.state, read)), saved.notes, uses)

        safe_targets = handler.read_targets(live, uses)
        if has_packed:
            handler.release_old_items(saved.notes, uses)
        if handler.kind in ("object", "module"):
            copied_bytes = _unread_bytes([leaves[keys] for keys in leaves.keys() - safe_targets])
            if copied_bytes > max(spare, _SMALL_COPY_BYTES):
                # There is no memory for a copy, so we read into the object's own tensors. That goes wrong if
                # its `load_state_dict` clears them first, for example. We then load again, with the copy.
                risky_targets = {keys: tensor for keys, tensor in live.items() if can_overwrite(tensor, uses)}
                load_into(risky_targets | safe_targets)
                if not any(self._mismatches(handler)):
                    return
        load_into(safe_targets)

    def _read_leaf(
        self, handler: Stateful, keys: tree.Keys, leaf: Any, notes: dict[str, Any], live: Tensors, target: Any
    ) -> Any:
        """Return a saved leaf with its data, on its device, and sharded like the live tensor.

        If there is a `target` that fits, the data is read into it, and the result is that tensor.
        """
        if type(leaf) is Packed:
            return leaf.in_memory()
        template = handler.layout_template(keys, live)
        if target is not None and (target.shape, target.dtype) != (leaf.shape, leaf.dtype):
            target = None
        if type(leaf) is ShardedRef:
            if handler.fills_in_place:
                return self._read_sharded(leaf, template, is_in_place=True)
            has_dense_target = target is not None and data_address(target) != 0
            return self._read_sharded(leaf, template, is_in_place=has_dense_target)

        # The tensor was saved whole, but it may have to be a DTensor now.
        if is_dtensor(template) and template.shape == leaf.shape:
            # An optimizer's step count stays whole, even if its parameter is a DTensor without dimensions.
            is_step_count = not leaf.shape and keys not in live
            if not is_step_count:
                return sharded.distribute_like(stored.read(leaf), template)
        if is_stored(leaf) and target is not None and is_dense(target):
            leaf.read_into(target)
            return target
        return stored.read(leaf, _device_for(handler, keys, notes))

    def _read_sharded(self, saved: ShardedRef, template: Any, *, is_in_place: bool) -> Any:
        """Return a tensor that was saved as a DTensor. With `is_in_place`, read it into `template`."""
        if template is None:
            target = sharded.empty_for(saved, self._any_mesh)
        elif template.shape != saved.shape:  # An optimizer may keep a statistic for each row of a parameter.
            target = sharded.empty_for(saved, getattr(template, "device_mesh", None))
        else:
            # A shard of a tensor subclass was also saved as it is. That keeps its class, if it still fits.
            shard = self._own_file.get("shards", {}).get(saved.key)
            has_own_shard = shard is not None and not self._is_resized
            if has_own_shard and is_dtensor(template) and sharded.shard_fits(shard, saved, template):
                return sharded.dtensor_from_shard(shard, template)
            if not is_in_place:
                target = torch.empty_like(template, dtype=saved.dtype)
            elif template.requires_grad:
                target = template.detach()
            else:
                target = template
        self._contents.fill(target, saved, self._source_rank)
        return target

    @functools.cached_property
    def _any_mesh(self) -> Any:
        """A mesh for the saved DTensors that match no live tensor, or None if this job has no DTensors."""
        for handler in self._tracked.items.values():
            for tensor in _live_tensors(handler).values():
                if is_dtensor(tensor):
                    return tensor.device_mesh
        return None

    # Comparing.

    def verify(self) -> list[str]:
        """Return a few keys of each object whose live value is not the saved one after `apply`."""
        found = []
        with contextlib.closing(self._contents):
            for handler in self._tracked.items.values():
                found += self._mismatches(handler)
        self._summaries.clear()
        return found

    def _mismatches(self, handler: Stateful) -> list[str]:
        """Return a few keys at which one object's state differs from what it was given."""
        if handler.name not in self._summaries:
            return []
        try:
            summary = self._summaries[handler.name]
            live = handler.get()
            if handler.kind == "module":  # `check` has allowed other keys only where a hook may rename them.
                summary = {key: value for key, value in summary.items() if key in live}
            found = mismatches(handler.name, summary, live, handler.open_levels)
            return list(itertools.islice(found, _MOST_MISMATCHES))
        except CheckpointError:
            raise  # The new state cannot be encoded, so every later save would fail.
        except Exception as error:
            return [f"{handler.name} (whose state cannot be taken now: {describe(error)})"]


def _unread_bytes(state: Any) -> int:
    """Return the size of the tensors of an encoded state that are still in the files."""
    return sum(tensor.nbytes for tensor in tree.find(state, is_stored).values())


def _live_tensors(handler: Stateful) -> Tensors:
    """Return an object's tensors, under the keys that they have in its encoded state."""
    encoder = Encoder()
    state = encoder.encode(handler.name, handler.peek(), handler.open_levels)
    return {
        keys: encoder.dtensors[leaf.key] if type(leaf) is ShardedRef else leaf
        for keys, leaf in tree.find(state, is_any_tensor).items()
    }


def _device_for(handler: Stateful, keys: tree.Keys, notes: dict[str, Any]) -> torch.device:
    """Return the device that the notes name for a tensor, or else the handler's default."""
    device_type = notes["devices"].get(keys)
    if device_type:
        return rank_device.at(device_type, notes.get("device_distances", {}).get(keys, 0))
    return handler.home(keys) or CPU


def check_names(saved: list[str], tracked: list[str]) -> None:
    """Raise `CheckpointError` unless the checkpoint has exactly the names that `resume()` was given."""
    problems = []
    missing = [repr(name) for name in tracked if name not in saved]
    if missing:
        problems.append(f"it has nothing for {listed(missing)}")
    unexpected = [repr(name) for name in saved if name not in tracked]
    if unexpected:
        problems.append(f"it holds {listed(unexpected)}, which resume() was not given")
    if problems:
        raise CheckpointError(
            f"{', and '.join(problems)}. Track what the run tracked ({', '.join(saved) or 'nothing'}), "
            "or start a new run in another dir."
        )
