"""Runs a generated script in real processes, and compares what two runs have left."""

import collections
from pathlib import PurePath

import numpy as np
import torch

from tests.script import generator
from tests.support.processes import Sandbox

PRELOAD = ("torchmetrics", "tqdm")
STOPPED = 75


class Run:
    """One run of a seed's script, over all its attempts, in a folder of its own."""

    def __init__(self, seed, folder):
        generator.write(seed, folder)
        self._sandbox = Sandbox(folder)
        self._out = folder / "out"

    def _attempt(self, stops, *exit_codes):
        env = {"STOP_AFTER": ",".join(map(str, stops))}
        process = self._sandbox.python(generator.SCRIPT, env=env, preload=PRELOAD)
        found = process.wait()
        assert found in exit_codes, f"the script exited with {found}, not {exit_codes}:\n{process.output}"
        return found

    def finish(self, stops=()):
        """Run the script to its end, and start it again after each of the steps in `stops`."""
        for step in stops:
            if self._attempt(stops, STOPPED, 0) == 0:
                # A `break` below the last step has ended the training before the stop could.
                assert self.steps == step, f"the script was not stopped after step {step}"
                return self
            checkpoint = self._sandbox.folder / f"run/step-{step}"
            assert checkpoint.is_dir(), f"the script was not stopped after step {step}"
        self._attempt(stops, 0)
        return self

    @property
    def steps(self):
        return _load(self._out / "final.pt")["guard.steps"]

    def results(self):
        """Each value in each file that the script has written, by a path that says where it is."""
        found = {}
        for path in sorted(self._out.iterdir()):
            content = _load(path) if path.suffix == ".pt" else path.read_text().splitlines()
            found.update(leaves(path.name, content))
        return found


def _load(path):
    # The bytes of two such files can differ although their values are equal, so we compare the values.
    return torch.load(path, weights_only=False)


def leaves(path, value):
    """Pairs of a path and a text. Two values give equal pairs only if their types and bits are equal."""
    kind = type(value).__name__
    if isinstance(value, dict):
        yield path, f"{kind} with the keys {sorted(map(repr, value))}"
        for key, child in value.items():
            yield from leaves(f"{path}[{key!r}]", child)
    elif isinstance(value, list | tuple | collections.deque):
        yield path, f"{kind} of length {len(value)}"
        for index, child in enumerate(value):
            yield from leaves(f"{path}[{index}]", child)
    elif isinstance(value, torch.Tensor | np.ndarray):
        # Printing the array itself would round its numbers.
        yield path, f"{kind} of {value.dtype} and shape {tuple(value.shape)}: {value.tolist()}"
    elif value is None or isinstance(value, int | float | str | PurePath):
        yield path, repr(value)
    else:
        raise TypeError(f"{path} is a {kind}, which this comparison does not know. Add it to `leaves`.")


def differences(expected, found):
    """One line for each path at which two runs' `results` differ."""
    lines = []
    for path in expected | found:
        wanted, got = expected.get(path, "nothing"), found.get(path, "nothing")
        if wanted != got:
            lines.append(f"{path}: expected {wanted[:120]}, found {got[:120]}")
    return lines
