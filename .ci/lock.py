"""Prints the pins of the environment that runs it: `.venv/bin/python .ci/lock.py >constraints.txt`."""

import importlib.metadata

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

HEADER = """\
# The versions with which the tests pass. docs/contributing.md says how to renew this file.
# A pin with a marker has no release for an older Python, so pip chooses a version by itself there."""
NOT_PINNED = {"preempt-slurm", "pip"}
PYTHONS = ("3.10", "3.11", "3.12", "3.13")


def oldest_python(package):
    allowed = SpecifierSet(package.metadata.get("Requires-Python", ""))
    # A late patch release stands for each Python, since some packages rule out the first few.
    return next(python for python in PYTHONS if f"{python}.99" in allowed)


def pin(package):
    # A local version, such as the "+cpu" of torch, exists only on the index that it came from.
    line = f"{canonicalize_name(package.name)}=={Version(package.version).public}"
    oldest = oldest_python(package)
    if oldest == PYTHONS[0]:
        return line
    return f'{line}; python_version >= "{oldest}"'


if __name__ == "__main__":
    packages = {canonicalize_name(package.name): package for package in importlib.metadata.distributions()}
    print(HEADER)
    for name in sorted(packages.keys() - NOT_PINNED):
        print(pin(packages[name]))
