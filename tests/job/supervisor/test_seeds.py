"""Below `preempt run`, a script that sets no seed draws the same numbers on each start of its job."""

import collections
import json

import pytest

from tests.support.internals import restart_env

DRAW = """
import json, os, random, sys
import numpy
name = " ".join([os.environ.get("RANK", ""), os.environ.get("FOLD", ""), *sys.argv[1:2]]).strip()
with open("drawn", "a") as file:
    print(json.dumps([name, random.random(), numpy.random.rand(), hash("text")]), file=file)
"""
SPLIT = """
import os, signal, torch, preempt
from torch.utils.data import DataLoader, random_split
train, validation = random_split(range(50), [40, 10])
model = torch.nn.Linear(1, 1)
with preempt.Guard() as guard, open("seen", "a") as seen:
    guard.resume(model=model)
    for epoch in guard.epochs(3):
        for batch in guard.batches(DataLoader(train, 10, shuffle=True)):
            print(*batch.tolist(), file=seen)
            if guard.steps == 5:
                os.kill(os.getpid(), signal.SIGUSR2)
            guard.step()
print("both:", len(set(validation) & set(map(int, open("seen").read().split()))), "restarts:", guard.restarts)
"""


def start(sandbox, script, restarts, job="job"):
    """One start of a job. Returns what each process has drawn."""
    (sandbox.folder / "draw.py").write_text(DRAW)
    drawn = sandbox.folder / "drawn"
    drawn.unlink(missing_ok=True)
    env = restart_env(sandbox.folder / job, restarts)
    process = sandbox.start("preempt", "run", "--", "sh", "-c", script, env=env)
    assert process.wait() == 0, process.output
    found = collections.defaultdict(list)
    for name, *numbers in map(json.loads, drawn.read_text().splitlines()):
        found[name].append(numbers)
    return dict(found)


def test_each_process_has_its_own_numbers_and_gets_them_again(sandbox):
    commands = [
        "python draw.py a; python draw.py a",
        "RANK=0 python draw.py & RANK=1 python draw.py; wait",
        "FOLD=x python draw.py; FOLD=y python draw.py",
        "python draw.py b --out $(date +%Y%m%d-%H%M%S)",
    ]
    first = start(sandbox, "; ".join(commands), 0)
    numbers = [number for draws in first.values() for draw in draws for number in draw[:2]]
    assert len(set(numbers)) == len(numbers) == 14
    assert start(sandbox, "; ".join(commands), 1) == first

    skipping = start(sandbox, f"FOLD=y python draw.py; {commands[-1]}; python draw.py new", 2)
    assert (skipping["y"], skipping["b"]) == (first["y"], first["b"])
    assert skipping["new"][0][0] not in numbers
    assert start(sandbox, "python draw.py a", 0, job="another")["a"][0][0] not in numbers


def test_a_seed_of_the_scripts_own_wins(sandbox):
    code = "import random; random.seed(1); import numpy.random; print(random.random())"
    process = sandbox.start("preempt", "run", "--restart", "--", "python", "-c", code)
    assert process.wait() == 0 and "0.13436424411240122" in process.output


@pytest.mark.slow
def test_a_random_split_without_a_seed_keeps_its_validation_set(sandbox):
    (sandbox.folder / "split.py").write_text(SPLIT)
    process = sandbox.start("preempt", "run", "--restart", "--", "sh", "-c", "exec python split.py --tag $$")
    assert process.wait() == 0, process.output
    assert "both: 0 restarts: 1" in process.output
