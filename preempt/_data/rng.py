"""The global random generators: Python's, NumPy's, and torch's on the CPU and on the accelerator.

`capture` and `restore` move their state in and out of checkpoints. We call the first three the "host"
generators, as opposed to those of a device.

`IsolatedRng` is for samplers and streams that draw from the global generators while training draws too. Their
code calls `random.random()` and the like, so we cannot hand it another generator. Instead we swap the state
of the global generators before and after each call. That includes the generator of this rank's device.
"""

from __future__ import annotations

import copy
import random
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from preempt._checkpoint.encoding.digests import stable_digest
from preempt._data import plain, python_generator
from preempt._torch import rank_device, versions

T = TypeVar("T")
State = dict[str, Any]
"""Any state that can go into a checkpoint."""

_numpy: Any = np.random  # Its type stubs lack the two functions that exchange the bit generator.


class _GeneratorAccess(NamedTuple):
    """The functions that read, set and seed one generator."""

    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]
    seed: Callable[[int], object]


_HOST = {
    "python": _GeneratorAccess(random.getstate, random.setstate, random.seed),
    "numpy": _GeneratorAccess(
        lambda: plain.encode(np.random.get_state(legacy=False)),
        lambda state: np.random.set_state(plain.decode(state)),
        lambda seed: np.random.seed(seed & 0xFFFFFFFF),
    ),
    "torch": _GeneratorAccess(
        torch.get_rng_state,
        lambda state: torch.set_rng_state(state.cpu().clone()),
        torch.default_generator.manual_seed,
    ),
}


def capture() -> State:
    """Return the state of all the global generators, in types that a checkpoint can hold."""
    state = capture_host() | capture_accelerator()
    dtensor_states = versions.dtensor_rng_states()
    if dtensor_states:
        state["dtensor"] = dtensor_states
    return state


def capture_host() -> State:
    """Return the state of Python's and NumPy's generators, and of torch's on the CPU."""
    return {name: access.get_state() for name, access in _HOST.items()}


def capture_accelerator() -> State:
    """Return the state of the devices' generators. It is empty if this process has not used a device yet."""
    kind, module = _accelerator()
    if module is None:
        return {}
    is_in_use = not hasattr(module, "is_initialized") or module.is_initialized()
    if not is_in_use or rank_device.is_capturing():
        return {}
    # We take all devices, since a rank may draw on several. Asking for a state creates no context on a
    # device.
    states = [module.get_rng_state(index) for index in range(rank_device.count(kind))]
    own = rank_device.own(kind)
    return {"accelerator": {"type": kind, "state": states[own], "own": own, "all": states}}


def restore(state: State) -> None:
    """Set the generators that `state` holds, and leave the others as they are."""
    for name, access in _host_and_device(_own_device_generator()).items():
        if name in state:
            access.set_state(state[name])
    _restore_accelerator(state.get("accelerator"))
    if "dtensor" in state:
        versions.set_dtensor_rng_states(state["dtensor"])


def _restore_accelerator(saved: State | None) -> None:
    kind, module = _accelerator()
    if module is None or not saved:
        return
    if saved["type"] != kind:
        return  # The state is from another kind of accelerator.
    if hasattr(module, "init"):
        module.init()  # torch delays `manual_seed` until this call, and that seed would replace our state.
    # The rank may have another device now. Its own state goes to that one, and the others move with it.
    first_index = rank_device.own(kind) - saved.get("own", 0)
    for index, device_state in enumerate(saved.get("all", [saved["state"]]), first_index):
        if 0 <= index < rank_device.count(kind):
            module.set_rng_state(device_state.cpu(), index)


def undisturbed(fn: Callable[..., T], *args: Any) -> T:
    """Return `fn(*args)`, and put the global generators back to the state that they had before.

    Even `IsolatedRng.call` needs this to leave no trace, since a swap drops NumPy's cached normal value.
    """
    before = capture_host() | capture_accelerator()
    try:
        return fn(*args)
    finally:
        restore(before)


def seed_host(seed: int) -> None:
    """Seed the host generators from a 64-bit number. This runs for every batch, so it must be cheap."""
    random.seed(seed)
    # NumPy and torch both use the Mersenne twister, and each reads 32 bits of the seed. With the same bits
    # they would draw the same numbers, so NumPy gets the upper half.
    np.random.seed(seed >> 32 & 0xFFFFFFFF)
    torch.default_generator.manual_seed(seed)


def branch(state: State, rank: int) -> None:
    """Seed this rank's generators with a value of its own, which is derived from another rank's `state`."""
    seed = stable_digest([state, rank])
    torch.manual_seed(seed)  # This seeds the devices too.
    seed_host(seed)


def _accelerator() -> tuple[str, Any]:
    """Return the kind of accelerator and its module, such as `torch.cuda`, if that has generators."""
    kind = rank_device.accelerator()
    if kind is None:
        return "cpu", None
    module = torch.get_device_module(kind)
    if not hasattr(module, "get_rng_state"):
        return kind, None
    return kind, module


def _own_device_generator() -> torch.Generator | None:
    """Return the generator of this rank's device, or None if none is in use or its kind does not show it."""
    kind, module = _accelerator()
    generators = getattr(module, "default_generators", ())  # CUDA fills this when it is first used.
    if not generators or not module.is_initialized():
        return None
    if rank_device.is_capturing():
        return None  # A generator's state cannot be read while a CUDA graph is being captured.
    own: torch.Generator = generators[rank_device.own(kind)]
    return own


def _host_and_device(generator: torch.Generator | None) -> dict[str, _GeneratorAccess]:
    """Return the host generators by name, and a device's `generator` under a name such as "cuda"."""
    if generator is None:
        return _HOST
    kind, _ = _accelerator()
    access = _GeneratorAccess(
        generator.get_state, lambda state: generator.set_state(state.cpu()), generator.manual_seed
    )
    return {**_HOST, kind: access}


def _digests(generators: dict[str, _GeneratorAccess]) -> dict[str, int]:
    """Return a digest of each generator's state. It changes whenever that generator draws."""
    states = {
        "python": np.array(random.getstate()[1], np.uint32),
        "numpy": _numpy.get_bit_generator().state,  # This lacks the cached normal value, which a swap drops.
        "torch": torch.get_rng_state().numpy(),
    }
    for name in generators.keys() - states.keys():
        states[name] = generators[name].get_state()
    return {name: stable_digest(state) for name, state in states.items()}


class IsolatedRng:
    """A second set of the global generators, for code whose draws must not depend on those of training.

    The set starts as a copy of the global generators. So code that seeds a generator, and then goes on
    drawing from it, gets the numbers that it expects.

    Attributes:
        on_device: The generator of this rank's device, if that is swapped too.
    """

    def __init__(self) -> None:
        # These four hold the set that is not in use: ours outside `call`, and training's inside it.
        self._python = python_generator.copy()
        # Reading and writing NumPy's state takes 60 µs, while exchanging its bit generator takes no time.
        self._numpy = copy.deepcopy(_numpy.get_bit_generator())
        self._torch = torch.get_rng_state()
        self.on_device = _own_device_generator()
        self._device_state: Any = None if self.on_device is None else self.on_device.get_state()

        self._generators = _host_and_device(self.on_device)
        # For each generator whose copy and original still give the same sequence: a digest of its start.
        self._shared_origins = _digests(self._generators)

    def call(self, fn: Callable[..., T], *args: Any) -> T:
        """Return `fn(*args)`. While it runs, the global generators are this set."""
        self._swap()
        try:
            return fn(*args)
        finally:
            self._swap()

    def _swap(self) -> None:
        """Exchange the global generators with the set that we hold. This runs twice for every batch."""
        cpu = torch.default_generator
        python_state = python_generator.copy()
        numpy_generator = _numpy.get_bit_generator()
        torch_state = cpu.get_state()
        python_generator.put_back(self._python)
        _numpy.set_bit_generator(self._numpy)
        cpu.set_state(self._torch)
        self._python = python_state
        self._numpy = numpy_generator
        self._torch = torch_state
        if self.on_device is not None and not rank_device.is_capturing():
            device_state = self.on_device.get_state()
            self.on_device.set_state(self._device_state)
            self._device_state = device_state

    def separate(self, *, last: bool) -> None:
        """Keep training from drawing the same values as this copy, now and in the next pass.

        If both have drawn from a generator, training's generator gets a new seed. If only the copy has drawn,
        and this is the `last` call, training's takes over the copy's state, as if there had been no copy.
        """
        if not self._shared_origins or rank_device.is_capturing():
            return
        our_digests = self.call(_digests, self._generators)
        drawn_by_us = [name for name, origin in self._shared_origins.items() if our_digests[name] != origin]
        training_digests = _digests(self._generators) if drawn_by_us else {}
        for name in drawn_by_us:
            access = self._generators[name]
            if training_digests[name] != self._shared_origins[name]:
                access.seed(training_digests[name])
                del self._shared_origins[name]
            elif last:
                access.set_state(self.call(access.get_state))
        if last:
            self._shared_origins.clear()

    def state_dict(self) -> State:
        states = undisturbed(self.call, self._read_generators)
        return {"rng": states, "shared_origins": dict(self._shared_origins)}

    def _read_generators(self) -> State:
        return {name: access.get_state() for name, access in self._generators.items()}

    def has_drawn_as(self, state: State) -> bool:
        """Return whether this set stands where the saved `state` does.

        That state may be from a job with no device, or with another kind, so we compare only what both have.
        """
        ours = self.state_dict()["rng"]
        saved = state["rng"]
        return all(stable_digest(ours[name]) == stable_digest(saved[name]) for name in ours.keys() & saved)

    def load_state_dict(self, state: State) -> None:
        undisturbed(self.call, restore, state["rng"])
        self._shared_origins = {
            name: origin for name, origin in state["shared_origins"].items() if name in self._generators
        }
