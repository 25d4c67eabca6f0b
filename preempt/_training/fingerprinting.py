"""Takes the fingerprint of the training that is about to begin, from its objects and from the script.

A fingerprint tells one training from another, so that each finds its own checkpoints after a requeue. It has
two parts. The *identity* is what must not change within a run: the sizes of the models, the settings of the
optimizers, the seed and the data. The *context* only helps to tell trainings apart: the command line, and the
script's plain variables. `_run/fingerprint.py` stores and compares fingerprints.

Only rank 0 looks at the objects, so nothing here is a collective. The cost does not grow with the size of the
weights or the data, and no random number is drawn.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from preempt._checkpoint.encoding.codec import local_part
from preempt._checkpoint.encoding.digests import stable_digest
from preempt._data.learning_rate.scheduler import innermost
from preempt._run import fingerprint, texts
from preempt._run.fingerprint import CALLS, OPTIMIZER, SEED, SIZE, Fingerprint, as_stored
from preempt._script.identity import settings, trials
from preempt.config import Config

_LARGEST_CHOSEN_SEED = 10**9
"""People choose small seeds. A larger one is a time, or was drawn at random."""
_MOST_PARAM_GROUPS = 32
_MOST_TENSORS = 32
_MOST_ELEMENTS = 64
"""We sample at most this many elements of a tensor, and `_MOST_TENSORS` tensors of a list."""


@dataclasses.dataclass(frozen=True)
class TrainerSetup:
    """What an adapter knows about a training whose objects are loaded by its framework, not by us."""

    model: Any
    identity: Mapping[str, Any]
    """Further values that must not change within a run."""
    arguments: Mapping[str, Any]
    """The trainer's arguments, which count as context."""
    data: Any
    """The training data, if the trainer has it before it starts."""
    data_behind: Callable[[Any], Any]
    """Given the first training loader, it returns the data that is the same in every epoch, if any."""
    optimizers: Callable[[], Iterable[Any]]
    """Returns the optimizers, which exist only once training is under way."""


def at_entry(config: Config) -> Fingerprint:
    """Return what is known as the guard is entered. The script may yet set its seed and build its model."""
    lines = settings.lines_that_lead_here()
    arguments = {**texts.of_command_line(sys.argv[1:]), **as_stored({"the guard's line": lines[:1]})}
    training = Fingerprint(
        of_trial(config), arguments=arguments, variables=as_stored({CALLS: lines}), ranks=1
    )
    return _with_scripts_variables(training)


def at_resume(
    entry: Fingerprint, config: Config, objects: Mapping[str, Any], setup: TrainerSetup | None
) -> Fingerprint:
    """Complete the fingerprint `entry`. Call this before a checkpoint is loaded into `objects`."""
    training = _with_scripts_variables(dataclasses.replace(entry, identity=of_trial(config)))
    if setup is not None:
        objects = {"the model": setup.model}
        arguments = _as_context(settings.plain_values("", dict(setup.arguments)))
        training = training.extended(identity=as_stored(setup.identity), arguments=arguments)

    modules = {name: each for name, each in objects.items() if isinstance(each, torch.nn.Module)}
    identity = {SIZE + name: _count_parameters(module) for name, module in modules.items()}
    # A script that sets its learning rates by hand may have changed its parameter groups already.
    identity |= of_optimizers(objects.values(), with_groups=not settings.source_has("param_groups"))
    seed = torch.initial_seed()
    if _was_chosen(seed):
        identity[SEED] = seed

    weights_digest = stable_digest(_sample_weights(modules.values()))
    rng_digest = stable_digest(torch.get_rng_state())
    return dataclasses.replace(
        training.extended(identity=identity),
        initial_seed=seed,
        initial_weights=f"{weights_digest:x}",
        initial_rng=f"{rng_digest:x}",
    )


def _was_chosen(seed: int) -> bool:
    """Whether a person has chosen this seed. Any other seed differs on each start."""
    is_on_the_command_line = any(word.rpartition("=")[2] == str(seed) for word in sys.argv)
    if is_on_the_command_line:
        return True
    return seed < _LARGEST_CHOSEN_SEED and not settings.draws_its_seed()


# The context.


def _with_scripts_variables(training: Fingerprint) -> Fingerprint:
    """Add the arguments and plain variables of the functions that have called the guard."""
    found = settings.around_the_guard()
    arguments = _as_context(found.arguments) | texts.of_variables(found.texts, os.environ)
    return training.extended(arguments=arguments, variables=_as_context(found.variables))


def _as_context(values: Mapping[str, Any]) -> dict[str, Any]:
    """Keep the values whose names suggest that they tell trainings apart, in their stored form."""
    return as_stored({name: value for name, value in values.items() if texts.is_telling(name)})


# The identity.


def of_trial(config: Config) -> dict[str, Any]:
    """Return the parameters that a sweeper has picked for this training. They are empty outside a sweep."""
    parameters = trials.trial_parameters()
    if parameters is None:
        return {}
    user_has_named_the_run = config.dir or config.name
    if user_has_named_the_run and trials.WANDB_RUN in parameters:
        return {}  # wandb's agent gives a requeued trial a new id, so only the user's name can find its run.
    if not parameters:
        # A trial whose parameters we cannot see must not look like any other.
        return fingerprint.of_trial({"id": os.urandom(8).hex()})
    return fingerprint.of_trial({name: repr(value) for name, value in parameters.items()})


def of_optimizers(objects: Iterable[Any], *, with_groups: bool = False) -> dict[str, Any]:
    """Return the settings with which the optimizers among `objects` were made.

    We read their `defaults`, because a checkpoint or a scheduler changes only their parameter groups. With
    `with_groups`, the first learning rate and weight decay of each group are added.
    """
    identity = {}
    optimizers = [each for each in objects if isinstance(each, torch.optim.Optimizer)]
    for index, optimizer in enumerate(optimizers):
        suffix = f" (optimizer {index + 1})" if index > 0 else ""
        for name, value in _optimizer_settings(optimizer, with_groups=with_groups).items():
            if isinstance(value, torch.Tensor) and value.numel() == 1:
                value = value.item()
            # Flags such as `fused` are left out, since they may depend on the node.
            if name == "kind" or type(value) in (int, float, tuple):
                identity[f"{OPTIMIZER}{name}{suffix}"] = value
    return as_stored(identity)


def _optimizer_settings(optimizer: torch.optim.Optimizer, *, with_groups: bool) -> dict[str, Any]:
    defaults = dict(getattr(optimizer, "defaults", {}))
    values = {"kind": type(innermost(optimizer)).__name__, **defaults}
    # An optimizer that has state already has been loaded by the script, and its groups may have changed.
    if not with_groups or optimizer.state:
        return values
    for index, group in enumerate(optimizer.param_groups[:_MOST_PARAM_GROUPS]):
        for name in ("lr", "weight_decay"):
            if name in defaults:
                # A scheduler keeps the value that the group was made with as `initial_lr`.
                values[f"{name} in group {index}"] = group.get(f"initial_{name}", group.get(name))
    return values


def _count_parameters(module: torch.nn.Module) -> int:
    return sum(each.numel() for each in module.parameters() if not torch.nn.parameter.is_lazy(each))


def _sample_weights(modules: Iterable[torch.nn.Module]) -> list[str]:
    """Return a few elements from a few tensors of each module, as text."""
    samples = []
    for module in modules:
        weights = list(module.parameters())
        trained_weights = [each for each in weights if each.requires_grad]
        for tensors in (weights, trained_weights, list(module.buffers())):
            samples += _sample_tensors(tensors)
    return samples


def _sample_tensors(tensors: Sequence[torch.Tensor]) -> list[str]:
    samples = []
    tensor_stride = 1 + len(tensors) // _MOST_TENSORS
    # We begin at the end, so that the model's head is always among the samples.
    for tensor in tensors[::-tensor_stride]:
        with contextlib.suppress(Exception):  # The tensor may be lazy, sparse or on the meta device.
            elements = local_part(tensor).detach().view(-1)
            element_stride = 1 + len(elements) // _MOST_ELEMENTS
            samples.append(repr(elements[::element_stride].tolist()))
    return samples
