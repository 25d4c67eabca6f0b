"""Reads one rank's state from a verified checkpoint, and fits it to the tracked objects."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import torch

from preempt.checkpoint import tree
from preempt.checkpoint.codec import Sharded, decode, is_dtensor
from preempt.checkpoint.kinds import Stateful, listed, merge
from preempt.checkpoint.manifest import STATE, Manifest, rank_file
from preempt.checkpoint.state import Tracked
from preempt.checkpoint.verdict import describe
from preempt.errors import CheckpointError


class Load:
    """Construction reads and checks, and changes nothing. `apply` then fills the objects."""

    def __init__(self, path: Path, manifest: Manifest, tracked: Tracked, rank: int, size: int) -> None:
        self._path, self._tracked, self._rank = path, tracked, rank
        self._old_size, self._resized = manifest.world_size, manifest.world_size != size
        self._files: dict[tuple[str, bool], Any] = {}
        _check_names(manifest.objects, list(tracked.items))
        self._own = self._read(rank_file(0 if self._resized else rank))
        self.private = decode(self._own["private"])
        self._states = {}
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
            file = torch.load(self._path / name, map_location="cpu", weights_only=True, mmap=mmap)
            self._files[name, mmap] = file
        return self._files[name, mmap]

    def _find(self, name: str, item: Stateful) -> tuple[Any, dict[str, Any]]:
        own = self._own
        notes = decode(own["notes"][name])
        if notes["partitioned"] and (self._resized or not item.partitioned):
            files = [self._read(rank_file(rank), mmap=True) for rank in range(self._old_size)]
            whole = item.part_of(merge([decode(file["objects"][name]) for file in files]))
            tensors = tree.find(whole, torch.is_tensor)
            return tree.replace(whole, {keys: tensor.clone() for keys, tensor in tensors.items()}), notes
        if self._resized and (name in own["objects"] or name in self._tracked.per_rank):
            own = self._read(rank_file(self._rank % self._old_size))
            notes = decode(own["notes"][name])
        if name in own["objects"]:
            return decode(own["objects"][name]), notes
        return decode(tree.replace(self._read(STATE)[name], own["differences"].get(name, {}))), notes

    def apply(self) -> None:
        # Dicts last: loading an optimizer or a model may replace what a dict is compared with.
        for name in sorted(self._states, key=lambda name: self._tracked.items[name].kind == "dict"):
            item, (state, notes) = self._tracked.items[name], self._states.pop(name)
            try:
                item.load(self._with_shards(item, state), notes)
            except Exception as error:
                raise CheckpointError(f"{name} refused its state: {describe(error)}") from error

    @functools.cached_property
    def _any_dtensor(self) -> Any:
        states = [item.peek() for item in self._tracked.items.values()]
        return next((leaf for _, leaf in tree.leaves(states) if is_dtensor(leaf)), None)

    def _with_shards(self, item: Stateful, state: Any) -> Any:
        """`state` with its DTensors read, and its tensors sharded like the live ones, whatever they were."""
        saved = tree.find(state, lambda leaf: isinstance(leaf, Sharded | torch.Tensor))
        if not any(isinstance(leaf, Sharded) for leaf in saved.values()):
            parameters = (item.counterpart(keys, {}) for keys in saved)
            if not saved or (self._any_dtensor is None and not any(map(is_dtensor, parameters))):
                return state
        from preempt.checkpoint import sharded

        live = dict(tree.leaves(item.peek()))
        values, wanted = {}, {}
        for keys, leaf in saved.items():
            model = item.counterpart(keys, live)
            same_shape = isinstance(model, torch.Tensor) and tuple(model.shape) == tuple(leaf.shape)
            if isinstance(leaf, Sharded):
                if item.fills_in_place and same_shape:
                    target = model.detach()
                else:
                    target = sharded.blank(leaf, self._any_dtensor if model is None else model)
                values[keys] = wanted[leaf.key] = target
            elif is_dtensor(model) and same_shape and (leaf.dim() or keys in live):
                values[keys] = sharded.split(leaf, model)
        if wanted:
            sharded.load(wanted, self._path)
        return tree.replace(state, values)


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
