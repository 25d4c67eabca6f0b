"""Real text that every Python has. It is the Python Software Foundation's, and is read in place."""

from __future__ import annotations

import argparse
import importlib.util
import inspect
import logging


def _has_documentation() -> bool:
    # Slim distributions leave it out.
    return all(importlib.util.find_spec(name) for name in ("pydoc_data", "pydoc_data.topics"))


SOURCE = "Python's own documentation" if _has_documentation() else "Python's standard library"


def read() -> bytes:
    if _has_documentation():
        from pydoc_data.topics import topics

        texts = [topics[name] for name in sorted(topics)]
    else:
        texts = [inspect.getsource(module) for module in (argparse, inspect, logging)]
    return " ".join(" ".join(texts).split()).encode("ascii", "ignore")
