"""Runs tests on a copy of the project in which any statement may pause, as it would on a busy machine.

    python -m tests.support.jitter -n 6 tests/training

A race in the product, or an order between ranks that a test takes for granted, shows far more often here.
One clean run proves little, so repeat it. The arguments are pytest's.
"""

import ast
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.processes import ROOT

# The chance of a pause. A test's script has few statements, and they are where it places its events.
CHANCES = {"preempt": 0.005, "tests": 0.15}
# These trace the source line by line, or check what it imports.
UNFIT = ("tests/ranks", "tests/test_package.py")

# Only a statement's first runs, so that a hot loop stays fast. `random` belongs to the job under test.
PAUSE = """
def _pause(site, calls={{}}, sleep=__import__("time").sleep, draw=__import__("os").urandom):
    calls[site] = calls.get(site, 0) + 1
    if calls[site] <= 12 and int.from_bytes(draw(2), "big") < {chance} * 65536:
        sleep(0.3 * (draw(1)[0] / 255) ** 3)
"""


def _after_preamble(statements):
    """Where the first ordinary statement is: after a docstring and `__future__` imports."""
    futures = sum(isinstance(each, ast.ImportFrom) and each.module == "__future__" for each in statements)
    return futures + (isinstance(getattr(statements[0], "value", None), ast.Constant))


def with_pauses(source, chance):
    """`source` with a call of `_pause` before each statement of each function."""
    tree = ast.parse(source)
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    for node in {node for function in functions for node in ast.walk(function)}:
        if isinstance(body := getattr(node, "body", None), list) and not isinstance(node, ast.ClassDef):
            for index in reversed(range(_after_preamble(body), len(body))):
                body.insert(index, ast.parse(f"_pause({body[index].lineno})").body[0])
    tree.body[_after_preamble(tree.body) : 0] = ast.parse(PAUSE.format(chance=chance)).body
    return ast.unparse(tree)


def main(arguments):
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "project")
        shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".venv", ".*_cache", "__pycache__"))
        for part, chance in CHANCES.items():
            for path in (copy / part).rglob("*.py"):
                if not path.name.startswith("test_") and path.stat().st_size:
                    path.write_text(with_pauses(path.read_text(), chance))
        command = [sys.executable, "-m", "pytest", *(f"--ignore={path}" for path in UNFIT), *arguments]
        return subprocess.call(command, cwd=copy, env={**os.environ, "PYTHONPATH": str(copy)})


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
