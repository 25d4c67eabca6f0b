"""Reads one rank's state from a verified checkpoint, and fits it to the tracked objects.

Reading and checking come first, on all ranks, and change nothing. So a checkpoint that does not fit leaves no
object half loaded. A rank's state is the shared file with its own differences put in. After a change of the
world size it starts from rank 0's, and DTensors are read in the layout that the live tensors have now.
"""

from __future__ import annotations

import functools
import itertools
from pathlib import Path
from typing import Any

import torch

from preempt.checkpoint import storage, tree
from preempt.checkpoint.codec import Encoder, Sharded, decode, expose, is_dtensor
from preempt.checkpoint.collective import describe
from preempt.checkpoint.comparison import mismatches
from preempt.checkpoint.kinds import Stateful, listed, merge
from preempt.checkpoint.manifest import STATE, Manifest, rank_file
from preempt.checkpoint.state import Tracked
from preempt.errors import CheckpointError


class Load:
    """Construction reads and checks, and changes nothing. `apply` fills the objects, and `verify` looks."""

    def __init__(self, path: Path, manifest: Manifest, tracked: Tracked, rank: int, size: int) -> None:
        self._path, self._tracked, self._rank = path, tracked, rank
        self._old_size, self._resized = manifest.world_size, manifest.world_size != size
        self._files: dict[tuple[str, bool], Any] = {}
        _check_names(manifest.objects, list(tracked.items))
        self._own = self._read(rank_file(0 if self._resized else rank))
        self.private = decode(expose(self._own["private"]))
        self._states = {}
        self._loaded: dict[str, Any] = {}
        for name, item in tracked.items.items():
            state, notes = self._find(name, item)
            if notes["kind"] != item.kind:
                raise CheckpointError(f"{name} is a {notes['kind']} in the checkpoint and a {item.kind} now")
            item.check(state, notes)
            self._states[name] = state, notes
        self._files.clear()

    def _read(self, name: str, *, mmap: bool = False) -> Any:
        # Mapped only to pick parts out. Optimizers keep the tensors that they are given, and a mapping
        # would turn into a bus error once NFS has removed the file.
        if (name, mmap) not in self._files:
            path = storage.require_name(self._path / name)
            self._files[name, mmap] = torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
        return self._files[name, mmap]

    def _find(self, name: str, item: Stateful) -> tuple[Any, dict[str, Any]]:
        own = self._own
        notes = own["notes"][name]
        if notes["partitioned"] and (self._resized or not item.partitioned):
            files = [self._read(rank_file(rank), mmap=True) for rank in range(self._old_size)]
            whole = item.part_of(merge([expose(file["objects"][name]) for file in files]))
            tensors = tree.find(whole, torch.is_tensor)
            return tree.replace(whole, {keys: tensor.clone() for keys, tensor in tensors.items()}), notes
        if self._resized and (name in own["objects"] or name in self._tracked.per_rank):
            own = self._read(rank_file(self._rank % self._old_size))
            notes = own["notes"][name]
        if name in own["objects"]:
            return expose(own["objects"][name]), notes
        return expose(tree.replace(self._read(STATE)[name], own["differences"].get(name, {}))), notes

    def apply(self) -> None:
        # Modules first, whatever the order in `resume()`: loading gives lazy parameters their shapes.
        for name in sorted(self._states, key=lambda name: self._tracked.items[name].kind != "module"):
            item, (state, notes) = self._tracked.items[name], self._states.pop(name)
            try:
                state = self._loaded[name] = self._with_shards(item, _on_devices(state, notes["devices"]))
                item.load(decode(state))
                item.read_files(self._path)
            except Exception as error:
                raise CheckpointError(f"{name} refused its state: {describe(error)}") from error

    def verify(self) -> list[str]:
        """A few keys of each object whose live value is not the saved one. Collective if `state_dict` is."""
        found: list[str] = []
        for name, item in self._tracked.items.items():
            saved = self._loaded.pop(name)
            try:
                if item.shows_what_it_loaded:
                    live = item.get()
                    if item.kind == "module":  # `check` lets other keys pass only if a hook may rename them.
                        saved = {key: value for key, value in saved.items() if key in live}
                    found += itertools.islice(mismatches(name, saved, live), 3)
            except Exception as error:
                found.append(f"{name} (whose state cannot be taken now: {describe(error)})")
        return found

    @functools.cached_property
    def _mesh(self) -> Any:
        """A mesh for DTensors that have no live counterpart, if this job shards anything."""
        for item in self._tracked.items.values():
            for tensor in filter(is_dtensor, _live_tensors(item).values()):
                return tensor.device_mesh
        return None

    def _with_shards(self, item: Stateful, state: Any) -> Any:
        """`state` with its DTensors read, and its tensors sharded like the live ones, whatever they were."""
        saved = tree.find(state, lambda leaf: isinstance(leaf, Sharded | torch.Tensor))
        live = _live_tensors(item) if saved else {}
        models = {keys: item.counterpart(keys, live) for keys in saved}
        if not any(isinstance(saved[keys], Sharded) or is_dtensor(models[keys]) for keys in saved):
            return state
        from preempt.checkpoint import sharded

        values, wanted = {}, {}
        for keys, leaf in saved.items():
            model = models[keys]
            same_shape = model is not None and tuple(model.shape) == tuple(leaf.shape)
            if not isinstance(leaf, Sharded):
                # An optimizer's step count stays whole, even beside a parameter without dimensions.
                if is_dtensor(model) and same_shape and (leaf.dim() or keys in live):
                    values[keys] = sharded.split(leaf, model)
                continue
            shard = None if self._resized else self._own.get("shards", {}).get(leaf.key)
            if shard is not None and same_shape and is_dtensor(model) and sharded.fits(shard, leaf, model):
                values[keys] = sharded.around(shard, model)
                continue
            if same_shape and item.fills_in_place:
                target = model.detach()
            elif same_shape:
                target = torch.empty_like(model, dtype=leaf.dtype)
            else:  # Such as an optimizer's statistics for each row.
                target = sharded.blank(
                    leaf, self._mesh if model is None else getattr(model, "device_mesh", None)
                )
            values[keys] = wanted[leaf.key] = target
        if wanted:
            storage.retry(lambda: sharded.load(dict(wanted), self._path))
        return tree.replace(state, values)


def _live_tensors(item: Stateful) -> dict[tree.Keys, Any]:
    """An object's tensors, under the keys that they have in its encoded state."""
    encoder = Encoder()
    state = expose(encoder.encode(item.name, item.peek()))
    found = tree.find(state, lambda leaf: isinstance(leaf, Sharded | torch.Tensor))
    return {keys: encoder.sharded[t.key] if isinstance(t, Sharded) else t for keys, t in found.items()}


def _on_devices(state: Any, devices: dict[tree.Keys, str]) -> Any:
    """`state` with what was on an accelerator on this rank's own, if it has one of that type."""
    if not devices or not torch.accelerator.is_available():
        return state
    kind = getattr(torch.accelerator.current_accelerator(), "type", None)
    tensors = tree.find(state, torch.is_tensor)
    return tree.replace(state, {keys: t.to(kind) for keys, t in tensors.items() if devices.get(keys) == kind})


def _check_names(saved: list[str], tracked: list[str]) -> None:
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
