"""Takes the fingerprint of the training that is about to begin, from its objects and from the script.

Only rank 0 looks at the objects, so nothing here is a collective. The cost does not grow with the weights or
the data, and no generator is moved.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from preempt._checkpoint.codec import local_part
from preempt._checkpoint.digests import stable_digest
from preempt._data.scheduler import innermost
from preempt._run import fingerprint, texts
from preempt._run.fingerprint import CALLS, OPTIMIZER, SEED, SIZE, Fingerprint, as_stored
from preempt._script import settings, trials
from preempt.config import Config

_LARGEST_CHOSEN_SEED = 10**9  # Larger ones are times, or were drawn at random.
_MOST_TENSORS, _MOST_ELEMENTS = 32, 64


@dataclasses.dataclass(frozen=True)
class TrainerSetup:
    """What an adapter knows of a training whose objects the framework loads, and we do not."""

    model: Any
    identity: Mapping[str, Any]
    arguments: Mapping[str, Any]
    data: Any
    """The training data, if the trainer has it before it starts."""
    data_behind: Callable[[Any], Any]
    """Given the first training loader, it returns the data that is the same in every epoch, if any."""
    optimizers: Callable[[], Iterable[Any]]
    """They exist only once training is under way."""


def at_entry(config: Config) -> Fingerprint:
    """What is known as the guard is entered. The script may yet set its seed and build its model."""
    lines = settings.lines_that_lead_here()
    arguments = {**texts.of_command_line(sys.argv[1:]), **as_stored({"the guard's line": lines[:1]})}
    training = Fingerprint(
        of_trial(config), arguments=arguments, variables=as_stored({CALLS: lines}), ranks=1
    )
    return _with_surroundings(training)


def at_resume(
    entry: Fingerprint, config: Config, objects: Mapping[str, Any], setup: TrainerSetup | None
) -> Fingerprint:
    """Before a checkpoint is loaded into the `objects`."""
    training = _with_surroundings(dataclasses.replace(entry, identity=of_trial(config)))
    if setup is not None:
        objects = {"the model": setup.model}
        arguments = _as_context(settings.plain_values("", dict(setup.arguments)))
        training = training.extended(identity=as_stored(setup.identity), arguments=arguments)
    modules = {name: each for name, each in objects.items() if isinstance(each, torch.nn.Module)}
    identity = {SIZE + name: _size(module) for name, module in modules.items()}
    # A script that sets its rates by hand may have done so already.
    identity |= of_optimizers(objects.values(), with_groups=not settings.source_has("param_groups"))
    seed = torch.initial_seed()
    was_given = any(word.rpartition("=")[2] == str(seed) for word in sys.argv)
    if was_given or (seed < _LARGEST_CHOSEN_SEED and not settings.draws_its_seed()):
        identity[SEED] = seed
    weights = f"{stable_digest(_samples_of_weights(modules.values())):x}"
    rng = f"{stable_digest(torch.get_rng_state()):x}"
    return dataclasses.replace(
        training.extended(identity=identity), initial_seed=seed, initial_weights=weights, initial_rng=rng
    )


def _with_surroundings(training: Fingerprint) -> Fingerprint:
    found = settings.around_the_guard()
    arguments = _as_context(found.arguments) | texts.of_variables(found.texts, os.environ)
    return training.extended(arguments=arguments, variables=_as_context(found.variables))


def _as_context(values: Mapping[str, Any]) -> dict[str, Any]:
    return as_stored({name: value for name, value in values.items() if texts.is_telling(name)})


def of_trial(config: Config) -> dict[str, Any]:
    """Empty unless a sweeper has picked this training."""
    parameters = trials.trial_parameters()
    if parameters is None:
        return {}
    if (config.dir or config.name) and trials.WANDB_RUN in parameters:
        return {}  # The agent gives a requeued trial a new id, so only the user's name can find its run.
    # A trial whose parameters we cannot see must not look like any other.
    shown = {name: repr(value) for name, value in parameters.items()} or {"id": os.urandom(8).hex()}
    return fingerprint.of_trial(shown)


def of_optimizers(objects: Iterable[Any], *, with_groups: bool = False) -> dict[str, Any]:
    """What the optimizers were made with. A checkpoint or a scheduler changes only their groups."""
    found = {}
    optimizers = [each for each in objects if isinstance(each, torch.optim.Optimizer)]
    for number, optimizer in enumerate(optimizers):
        which = f" (optimizer {number + 1})" if number else ""
        defaults = dict(getattr(optimizer, "defaults", {}))
        values = {"kind": type(innermost(optimizer)).__name__, **defaults}
        if with_groups and not optimizer.state:  # Else the script has loaded its own checkpoint.
            for index, group in enumerate(optimizer.param_groups[:_MOST_TENSORS]):
                own = {name: group.get(f"initial_{name}", group.get(name)) for name in ("lr", "weight_decay")}
                values |= {f"{name} in group {index}": own[name] for name in own.keys() & defaults.keys()}
        for name, value in values.items():
            is_a_number = isinstance(value, torch.Tensor) and value.numel() == 1
            value = value.item() if is_a_number else value
            if name == "kind" or type(value) in (int, float, tuple):  # Flags such as `fused` follow the node.
                found[f"{OPTIMIZER}{name}{which}"] = value
    return as_stored(found)


def _size(module: torch.nn.Module) -> int:
    return sum(each.numel() for each in module.parameters() if not torch.nn.parameter.is_lazy(each))


def _samples_of_weights(modules: Iterable[torch.nn.Module]) -> list[Any]:
    samples = []
    for module in modules:
        weights = list(module.parameters())
        trained = [each for each in weights if each.requires_grad]
        for tensors in (weights, trained, list(module.buffers())):
            for tensor in tensors[:: -(1 + len(tensors) // _MOST_TENSORS)]:  # From the end, where a head is.
                with contextlib.suppress(Exception):  # It may be lazy, sparse or on the meta device.
                    values = local_part(tensor).detach().view(-1)
                    samples.append(repr(values[:: 1 + len(values) // _MOST_ELEMENTS].tolist()))
    return samples
