"""The process's global random generators: Python's, NumPy's, and torch's on the CPU and the accelerator.

`capture` and `restore` move their state in and out of checkpoints. The "host" generators are the first three.

`IsolatedRng` is for samplers and streams that draw from these while training draws too. User code calls
`random.random()` and the like, so we cannot hand it another generator. We swap the state of the global ones
before and after each call instead, and that of this rank's device too.
"""

from __future__ import annotations

import copy
import random
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch

from preempt._checkpoint.digests import stable_digest
from preempt._data import plain, python_generator
from preempt._torch import rank_device, versions

T = TypeVar("T")
State = dict[str, Any]
_numpy: Any = np.random  # Its stubs hide the two functions that exchange the bit generator.


def capture() -> State:
    """A snapshot in plain types."""
    state = capture_host() | capture_accelerator()
    if apart := versions.dtensor_rng_states():
        state["dtensor"] = apart
    return state


def capture_accelerator() -> State:
    """An accelerator that this process has not used yet is left alone."""
    kind, module = _accelerator()
    is_in_use = module is not None and getattr(module, "is_initialized", lambda: True)()
    if not is_in_use or rank_device.is_capturing():
        return {}
    # All of them, since a rank may draw on several. Asking creates no context on a device.
    states = [module.get_rng_state(index) for index in range(rank_device.count(kind))]
    own = rank_device.own(kind)
    return {"accelerator": {"type": kind, "state": states[own], "own": own, "all": states}}


def capture_host() -> State:
    return {name: get() for name, (get, _, _) in _HOST.items()}


def restore(state: State) -> None:
    """Set the generators that `state` holds, and no others."""
    for name, (_, put, _) in _with_device(_own_device_generator()).items():
        if name in state:
            put(state[name])
    kind, module = _accelerator()
    if module is not None and (saved := state.get("accelerator")) and saved["type"] == kind:
        getattr(module, "init", lambda: None)()  # Else a seed that waits for this would come after our state.
        for index, each in enumerate(
            saved.get("all", [saved["state"]]), rank_device.own(kind) - saved.get("own", 0)
        ):
            if 0 <= index < rank_device.count(kind):
                module.set_rng_state(each.cpu(), index)
    if "dtensor" in state:
        versions.set_dtensor_rng_states(state["dtensor"])


def seed_host(seed: int) -> None:
    """Seed all three from one 64-bit number. This runs for every batch, so it uses the cheapest calls."""
    random.seed(seed)
    # NumPy and torch are the same Mersenne twister, and each reads 32 bits: give them different halves.
    np.random.seed(seed >> 32 & 0xFFFFFFFF)
    torch.default_generator.manual_seed(seed)


def branch(state: State, rank: int) -> None:
    """Seed this rank's generators with a value of its own, derived from another rank's `state`."""
    seed = stable_digest([state, rank])
    torch.manual_seed(seed)
    seed_host(seed)


def _accelerator() -> tuple[str, Any]:
    if (kind := rank_device.accelerator()) is None:
        return "cpu", None
    module = torch.get_device_module(kind)
    return kind, module if hasattr(module, "get_rng_state") else None


def _own_device_generator() -> torch.Generator | None:
    """None if this process has not used an accelerator, or if its kind does not show its generators."""
    kind, module = _accelerator()
    generators = getattr(module, "default_generators", ())  # CUDA fills this as it is first used.
    if not generators or not module.is_initialized() or rank_device.is_capturing():
        return None
    own: torch.Generator = generators[rank_device.own(kind)]
    return own


Access = tuple[Callable[[], Any], Callable[[Any], object], Callable[[int], object]]
"""The functions that get a generator's state, set it, and seed the generator."""

_HOST: dict[str, Access] = {
    "python": (random.getstate, random.setstate, random.seed),
    "numpy": (
        lambda: plain.encode(np.random.get_state(legacy=False)),
        lambda state: np.random.set_state(plain.decode(state)),
        lambda seed: np.random.seed(seed & 0xFFFFFFFF),
    ),
    "torch": (
        torch.get_rng_state,
        lambda state: torch.set_rng_state(state.cpu().clone()),
        torch.default_generator.manual_seed,
    ),
}


def _with_device(generator: torch.Generator | None) -> dict[str, Access]:
    """The host's generators, and a device's under a name such as "cuda"."""
    if generator is None:
        return _HOST
    access = generator.get_state, lambda state: generator.set_state(state.cpu()), generator.manual_seed
    return {**_HOST, _accelerator()[0]: access}


def _digests(generators: dict[str, Access]) -> dict[str, int]:
    state = {
        "python": np.array(random.getstate()[1], np.uint32),
        "numpy": _numpy.get_bit_generator().state,  # Without the cached normal value, which a swap drops.
        "torch": torch.get_rng_state().numpy(),
    }
    state |= {name: generators[name][0]() for name in generators.keys() - state.keys()}
    return {name: stable_digest(value) for name, value in state.items()}


class IsolatedRng:
    """A second set of the global generators, for code whose draws must not depend on training's.

    It starts as a copy, so code that seeds a generator and goes on drawing sees what it expects.
    """

    def __init__(self) -> None:
        self._python = python_generator.copy()
        # Reading and writing NumPy's state takes 60 µs; exchanging its bit generator takes none.
        self._numpy = copy.deepcopy(_numpy.get_bit_generator())
        self._torch = torch.get_rng_state()
        self.on_device = _own_device_generator()
        self._device_state: Any = None if self.on_device is None else self.on_device.get_state()
        self._generators = _with_device(self.on_device)
        # For each generator whose copy and original still give the same sequence: a digest of its start.
        self._shared_origins = _digests(self._generators)

    def call(self, fn: Callable[..., T], *args: Any) -> T:
        self._swap()
        try:
            return fn(*args)
        finally:
            self._swap()

    def _swap(self) -> None:
        cpu = torch.default_generator
        held = python_generator.copy(), _numpy.get_bit_generator(), cpu.get_state()
        python_generator.put_back(self._python)
        _numpy.set_bit_generator(self._numpy)
        cpu.set_state(self._torch)
        self._python, self._numpy, self._torch = held
        if self.on_device is not None and not rank_device.is_capturing():
            device_state = self.on_device.get_state()
            self.on_device.set_state(self._device_state)
            self._device_state = device_state

    def separate(self, *, last: bool) -> None:
        """Keep training from drawing the same values as this copy, now and in the next pass.

        If both have drawn from a generator, training's gets a new seed. If only the copy has, and this is
        the `last` call, training's takes over the copy's state, as if there had been no copy.
        """
        if not self._shared_origins or rank_device.is_capturing():
            return
        ours = self.call(_digests, self._generators)
        drawn = [name for name, origin in self._shared_origins.items() if ours[name] != origin]
        theirs = _digests(self._generators) if drawn else {}
        for name in drawn:
            get, put, seed = self._generators[name]
            if theirs[name] != self._shared_origins[name]:
                seed(theirs[name])
                del self._shared_origins[name]
            elif last:
                put(self.call(get))
        if last:
            self._shared_origins.clear()

    def state_dict(self) -> State:
        states = undisturbed(
            self.call, lambda: {name: get() for name, (get, _, _) in self._generators.items()}
        )
        return {"rng": states, "shared_origins": dict(self._shared_origins)}

    def has_drawn_as(self, state: State) -> bool:
        """Whether it stands where `state` does. That may be from a job with no device, or another kind."""
        ours, saved = self.state_dict()["rng"], state["rng"]
        return all(stable_digest(ours[name]) == stable_digest(saved[name]) for name in ours.keys() & saved)

    def load_state_dict(self, state: State) -> None:
        undisturbed(self.call, restore, state["rng"])
        origins = state["shared_origins"]
        self._shared_origins = {name: origins[name] for name in origins if name in self._generators}


def undisturbed(fn: Callable[..., T], *args: Any) -> T:
    """Call `fn` and put the generators back: even a swap alone drops NumPy's cached normal value."""
    before = capture_host() | capture_accelerator()
    try:
        return fn(*args)
    finally:
        restore(before)
