"""What a training starts from, as plain values: the evidence of whose checkpoint a folder holds.

`Facts` describes the training that is about to begin. A run's `RunOrigin` has the facts of the attempt that
began it, and every value that a later attempt has had. Many values change on every start of one and the
same training, such as unseeded weights or a host's name, so `matching` weighs them by kind.

Only rank 0 looks, so nothing here may be a collective, and the cost does not grow with the weights.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import enum
import itertools
import math
import os
import random
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
import xxhash
from torch.nn.parameter import is_lazy

from preempt._run.run_dir import IDENTITY
from preempt._run.run_dir_checks import TIME_STAMP
from preempt._script import callers, frames


class Kind(str, enum.Enum):
    """The values are stored."""

    TRIAL = "trial"  # What a sweeper has picked.
    SIZE = "size"  # Of each module, and the number of ranks.
    LENGTH = "length"  # How long the training is to run.
    SEED = "seed"
    HYPERPARAMETER = "hyperparameter"  # The numbers that optimizers or a trainer were made with.
    VALUE = "value"  # In tracked dicts, schedulers and parameter groups, which a checkpoint replaces.
    CODE = "code"  # The text of the lines that led to the guard.
    ARGUMENT = "argument"  # Of the script's functions that led to the guard.
    VARIABLE = "variable"  # Of the script: its loop over folds, say.
    WEIGHTS = "weights"
    RNG = "rng"
    ENVIRONMENT = "environment"


Facts = dict[str, dict[str, Any]]
"""By kind and name."""

RANKS = "the number of ranks"
_STORED_KEYS = {"first": "first", "seen": "seen", "start": "start", "position": "position"}
_MOST_VALUES, _MOST_SEEN, _MOST_TENSORS, _MOST_ELEMENTS = 300, 64, 32, 64
_CLOCK = 10**9  # Numbers from here on are times, or were drawn at random. People choose smaller ones.
_OF_THE_LAUNCHER = re.compile(
    r"_|(SLURM|SRUN|SBATCH|PMI|OMPI|TORCHELASTIC|MASTER_|PREEMPT_|CUDA_|ROCR_|GPU_|ZE_|XDG_|SSH_|KRB5|TMP)"
    r"|(HOSTNAME|OLDPWD|SHLVL)$|.*(PID|PORT|RESTART|ATTEMPT)"
)
_OF_THE_START = re.compile(  # Variables with these words change when one and the same training starts again.
    r"(?<![a-z])(port|pid|rank|world|gpus?|device|workers|restarts?|attempt|resume|start|time|ckpt|checkpoint)"
    r"(?![a-z])"
)
_SECRET = re.compile(r"key|token|secret|passw|credential", re.IGNORECASE)


@dataclasses.dataclass
class RunOrigin:
    first: Facts = dataclasses.field(default_factory=dict)
    """Of the attempt that trained from step 0. Empty in a run that was begun by version 0.1."""
    seen: dict[str, dict[str, list[Any]]] = dataclasses.field(default_factory=dict)
    start: str = ""
    """Which start of its job the latest attempt belongs to."""
    position: str = ""
    """The name that the order of the trainings gave that attempt."""

    @classmethod
    def of(cls, facts: Facts) -> RunOrigin:
        origin = cls(first=facts)
        origin.add(facts)
        return origin

    @classmethod
    def read(cls, folder: Path) -> RunOrigin:
        stored = (IDENTITY.read(folder) or {}).get("origin", {})
        return cls(**{name: stored[key] for name, key in _STORED_KEYS.items() if key in stored})

    def write(self, folder: Path) -> None:
        with contextlib.suppress(OSError):  # A full disk costs the evidence, and must not cost the resume.
            if identity := IDENTITY.read(folder):
                stored = {key: getattr(self, name) for name, key in _STORED_KEYS.items()}
                IDENTITY.write(folder, {**identity, "origin": stored})

    def add(self, facts: Facts) -> None:
        for kind, values in facts.items():
            for name, value in values.items():
                seen = self.seen.setdefault(kind, {}).setdefault(name, [])
                if value not in seen and len(seen) < _MOST_SEEN:
                    seen.append(value)

    def names(self, kinds: Iterable[Kind]) -> set[tuple[str, str]]:
        return {(kind, name) for kind in kinds for name in self.seen.get(kind, ())}

    def agrees(self, facts: Facts, kinds: Iterable[Kind]) -> set[tuple[str, str]]:
        return {
            (kind, name)
            for kind in kinds
            for name, value in facts.get(kind, {}).items()
            if value in self.seen.get(kind, {}).get(name, ())
        }

    def differs(self, facts: Facts, kind: Kind, *, if_steady: bool = False) -> list[str]:
        """The names whose value no attempt has had. `if_steady` leaves out those that have varied before."""
        seen = self.seen.get(kind, {})
        return [
            name
            for name, value in facts.get(kind, {}).items()
            if name in seen and value not in seen[name] and not (if_steady and len(seen[name]) > 1)
        ]


def of_objects(objects: Mapping[str, Any], ranks: int) -> Facts:
    """Of the tracked objects, before a checkpoint is loaded into them."""
    sizes, weights = {RANKS: ranks}, {}
    hyperparameters: dict[str, Any] = {}
    for name, obj in objects.items():
        if isinstance(obj, torch.nn.Module):
            tensors = [each for each in obj.parameters() if not is_lazy(each)]
            sizes[f"the size of {name}"] = sum(each.numel() for each in tensors)
            trained = [each for each in tensors if each.requires_grad]
            weights[name] = _digest_of_samples(tensors, trained, list(obj.buffers()))
        elif isinstance(obj, torch.optim.Optimizer):  # A script's own checkpoint changes only the groups.
            hyperparameters |= _numbers(plain_values(name, getattr(obj, "defaults", {})))
        elif isinstance(obj, dict) and (found := [v for _, v in _leaves(name, obj) if torch.is_tensor(v)]):
            weights[name] = _digest_of_samples(found)
    seed = torch.initial_seed()
    generators = {
        "torch": torch.get_rng_state().numpy().tobytes(),
        "numpy": repr(np.random.get_state(legacy=False)["state"]).encode(),
        "python": repr(random.getstate()).encode(),
    }
    return {
        Kind.SIZE: sizes,
        Kind.WEIGHTS: weights,
        Kind.SEED: {"torch's seed": seed} if seed < _CLOCK else {},
        Kind.RNG: {name: xxhash.xxh32_hexdigest(state) for name, state in generators.items()},
        Kind.HYPERPARAMETER: hyperparameters,
        Kind.VALUE: settings(objects),
    }


def settings(objects: Mapping[str, Any]) -> dict[str, Any]:
    """The plain values that a checkpoint would replace."""
    values: dict[str, Any] = {}
    for name, obj in objects.items():
        if isinstance(obj, torch.optim.Optimizer):
            for index, group in enumerate(obj.param_groups[:_MOST_TENSORS]):
                label = f"{name}.param_groups[{index}]" if len(obj.param_groups) > 1 else name
                options = {key: group[key] for key in getattr(obj, "defaults", ()) if key in group}
                if "lr" in options:  # As it was before a scheduler changed it.
                    options["lr"] = group.get("initial_lr", group["lr"])
                values |= _numbers(plain_values(label, options))
        elif isinstance(obj, torch.optim.lr_scheduler.LRScheduler):
            options = {k: v for k, v in vars(obj).items() if not k.startswith(("_", "last_", "base_lrs"))}
            values |= plain_values(name, options)
        elif isinstance(obj, dict):
            values |= plain_values(name, obj)
    return values


def of_callers() -> Facts:
    """Of the script and its environment. Texts may be private, so only short digests of them are kept."""
    arguments: dict[str, Any] = {}
    variables: dict[str, Any] = {}
    for depth, frame in enumerate(reversed(frames.user_frames())):
        where, parameters = f"{frame.f_code.co_name}#{depth}", callers.argument_names(frame)
        variables[f"line in {where}"] = frame.f_lineno
        for name, value in frames.variables(frame).items():
            is_scalar = value is None or type(value) in (int, float, str)
            if name in parameters or (is_scalar and not name.startswith("__")):
                found = {name: None} if value is None else plain_values(name, value)
                steady = {
                    f"{path} in {where}": v for path, v in found.items() if not _OF_THE_START.search(path)
                }
                (arguments if name in parameters else variables).update(steady)
    environment = {name: text for name, text in os.environ.items() if not _OF_THE_LAUNCHER.match(name)}
    numbers = {name: v for name, v in _numbers(arguments).items() if not _SECRET.search(name)}
    return {
        Kind.ARGUMENT: _digests(arguments) | numbers,
        Kind.VARIABLE: _digests(variables),
        Kind.ENVIRONMENT: _digests(environment),
        **of_trial(),
    }


def of_code() -> Facts:
    lines = [callers.source_line(frame) for frame in frames.user_frames()]
    return {Kind.CODE: _digests({"the code that leads here": lines})}


def of_trial() -> Facts:
    parameters = callers.trial_parameters()
    if parameters is None:
        return {}
    # None is left out, as `plain_values` would: two trials must not look alike.
    return {Kind.TRIAL: {name: repr(value) for name, value in parameters.items()}}


def plain_values(name: str, container: Any) -> dict[str, Any]:
    """The numbers and short texts in a config, by their paths."""
    found = {}
    for path, value in _leaves(name, container):
        cls = type(value)  # `isinstance` would wake a lazy proxy.
        is_scalar = issubclass(cls, torch.Tensor) and path.endswith("['lr']") and value.numel() == 1
        plain = value.item() if is_scalar or issubclass(cls, np.generic) else value
        plain = str(value) if issubclass(cls, PurePath) else plain
        is_secret = type(plain) is str and _SECRET.search(path)
        if type(plain) in (bool, int, float, str) and _is_plain(plain) and not is_secret:
            found[path] = plain
    return found


def _numbers(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if type(value) in (int, float)}


def _is_plain(value: float | str) -> bool:
    if isinstance(value, str):
        return len(value) <= 200 and not TIME_STAMP.search(value)
    return abs(value) < _CLOCK and not math.isnan(value)


def _leaves(path: str, node: Any) -> Iterator[tuple[str, Any]]:
    def walk(path: str, node: Any, depth: int) -> Iterator[tuple[str, Any]]:
        cls, omegaconf = type(node), sys.modules.get("omegaconf")
        if omegaconf and issubclass(cls, omegaconf.Container):
            node = omegaconf.OmegaConf.to_container(node)  # Unresolved: a resolver may draw random numbers.
        elif issubclass(cls, argparse.Namespace) or dataclasses.is_dataclass(cls):
            node = getattr(node, "__dict__", {})
        if type(node) in (list, tuple) and len(node) <= 8:  # A longer one is a history, and no setting.
            node = dict(enumerate(node))
        if not issubclass(type(node), dict) or depth > 6:  # Other mappings may read their values from disk.
            yield path, node
            return
        for key, value in list(itertools.islice(dict.items(node), _MOST_VALUES)):
            yield from walk(f"{path}[{key!r}]" if path else str(key), value, depth + 1)

    return itertools.islice(walk(path, node, 0), _MOST_VALUES)


def _digests(values: Mapping[str, Any]) -> dict[str, str]:
    shown = (name for name in values if not _SECRET.search(name))
    return {name: xxhash.xxh32_hexdigest(ascii(values[name]).encode())[:5] for name in shown}


def _digest_of_samples(*groups: Sequence[torch.Tensor]) -> str:
    digest = xxhash.xxh3_64()
    for tensors in groups:
        for tensor in tensors[:: -(1 + len(tensors) // _MOST_TENSORS)]:  # From the end, where a new head is.
            with contextlib.suppress(Exception), torch.no_grad():  # Lazy, sparse or on the meta device.
                local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
                if type(local) in (torch.Tensor, torch.nn.Parameter) and local.is_contiguous():
                    sample = local.view(-1)[:: 1 + local.numel() // _MOST_ELEMENTS]
                    digest.update(repr(sample.tolist()).encode())
    return digest.hexdigest()
