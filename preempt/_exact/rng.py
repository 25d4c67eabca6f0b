"""The process's global random generators: Python's, NumPy's, and torch's on the CPU and the accelerator."""

from __future__ import annotations

import copy
import ctypes
import random
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch

from preempt._exact import plain

T = TypeVar("T")
State = dict[str, Any]
_numpy: Any = np.random  # Its stubs hide the two functions that exchange the bit generator.


def capture() -> State:
    """A snapshot in plain types. An accelerator that this process has not used yet is left alone."""
    state = capture_host()
    kind, module = _accelerator()
    if module is not None and getattr(module, "is_initialized", lambda: True)():
        # Only the current device: asking the others could create a context on each of them.
        state["accelerator"] = {"type": kind, "state": module.get_rng_state()}
    return state


def capture_host() -> State:
    return {name: get() for name, (get, _, _) in _HOST.items()}


def restore(state: State) -> None:
    """Set the generators that `state` holds, and no others."""
    for name, (_, put, _) in _HOST.items():
        if name in state:
            put(state[name])
    kind, module = _accelerator()
    if module is not None and (saved := state.get("accelerator")) and saved["type"] == kind:
        module.set_rng_state(saved["state"].cpu())


def seed_host(seed: int) -> None:
    """Seed the three from one 64-bit number. This runs for every batch, so it takes the cheapest routes."""
    random.seed(seed)
    # NumPy and torch are the same Mersenne twister, and each reads 32 bits: give them different halves.
    np.random.seed(seed >> 32 & 0xFFFFFFFF)
    torch.default_generator.manual_seed(seed)


def branch(state: State, rank: int) -> None:
    """Give this rank streams of its own, derived from another rank's `state`."""
    seed = plain.digest([state, rank])
    torch.manual_seed(seed)
    seed_host(seed)


def _accelerator() -> tuple[str | None, Any]:
    device = torch.accelerator.current_accelerator()
    if device is None:
        return None, None
    module = torch.get_device_module(device)
    return device.type, module if hasattr(module, "get_rng_state") else None


_HOST: dict[str, tuple[Callable[[], Any], Callable[[Any], object], Callable[[int], object]]] = {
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


def _digests() -> dict[str, int]:
    state = {
        "python": np.array(random.getstate()[1], np.uint32),
        "numpy": _numpy.get_bit_generator().state,  # Without the cached normal deviate, which a swap drops.
        "torch": torch.get_rng_state().numpy(),
    }
    return {name: plain.digest(value) for name, value in state.items()}


def _python_state_access() -> tuple[Callable[[], Any], Callable[[Any], None]]:
    """The quickest way to read and write Python's generator, for states that stay in this process.

    `getstate` and `setstate` convert 625 integers, which for a swap there and back is 2% of a 1 ms batch.
    CPython keeps them inside the object, so where a check confirms that, the bytes are copied instead.
    """
    generator, start = vars(random)["_inst"], object.__basicsize__
    words = generator.getstate()[1]
    if sys.implementation.name == "cpython" and type(generator).__basicsize__ >= start + 4 * len(words):
        memory = (ctypes.c_char * (4 * len(words))).from_address(id(generator) + start)
        if memory.raw == np.array([words[-1], *words[:-1]], np.uint32).tobytes():

            def put(state: Any) -> None:
                memory.raw, generator.gauss_next = state

            return lambda: (memory.raw, generator.gauss_next), put
    return random.getstate, random.setstate


_get_python, _put_python = _python_state_access()


class IsolatedRng:
    """A second set of the host's global generators, for code whose draws must not depend on training's.

    It starts as a copy, so code that seeds a generator and goes on drawing sees what it expects.
    """

    def __init__(self) -> None:
        self._python = _get_python()
        # Reading and writing NumPy's state takes 60 µs; exchanging its bit generator takes none.
        self._numpy = copy.deepcopy(_numpy.get_bit_generator())
        self._torch = torch.get_rng_state()
        self._twins = _digests()  # The generators whose copy and original still walk one sequence.

    def call(self, fn: Callable[..., T], *args: Any) -> T:
        self._swap()
        try:
            return fn(*args)
        finally:
            self._swap()

    def _swap(self) -> None:
        cpu = torch.default_generator
        held = _get_python(), _numpy.get_bit_generator(), cpu.get_state()
        _put_python(self._python)
        _numpy.set_bit_generator(self._numpy)
        cpu.set_state(self._torch)
        self._python, self._numpy, self._torch = held

    def part(self, *, last: bool) -> None:
        """Keep the two sets from dealing the same numbers, now and in the next pass.

        Where both have drawn, training gets a new seed. Where only this set has, and this is the
        `last` call, training goes on from here, as if there had been one set all along.
        """
        if not self._twins:
            return
        ours = self.call(_digests)
        drawn = [name for name, origin in self._twins.items() if ours[name] != origin]
        theirs = _digests() if drawn else {}
        for name in drawn:
            get, put, seed = _HOST[name]
            if theirs[name] != self._twins[name]:
                seed(theirs[name])
                del self._twins[name]
            elif last:
                put(self.call(get))
        if last:
            self._twins.clear()

    def state_dict(self) -> State:
        return {"rng": undisturbed(self.call, capture_host), "twins": dict(self._twins)}

    def load_state_dict(self, state: State) -> None:
        undisturbed(self.call, restore, state["rng"])
        self._twins = dict(state["twins"])


def undisturbed(fn: Callable[..., T], *args: Any) -> T:
    """Call `fn` and put the generators back: a swap drops the normal deviate that NumPy had cached."""
    before = capture_host()
    try:
        return fn(*args)
    finally:
        restore(before)
