"""Provides the demo's training text, which comes from the installed Python, so that nothing is downloaded.

The text belongs to the Python Software Foundation. We read it where it is, and ship no copy of it.
"""

from __future__ import annotations

import argparse
import importlib.util
import inspect
import logging


def _has_documentation() -> bool:
    """Return whether this Python has the text for its `help()`. Slim distributions leave that out."""
    return all(importlib.util.find_spec(name) for name in ("pydoc_data", "pydoc_data.topics"))


SOURCE = "Python's own documentation" if _has_documentation() else "Python's standard library"


def read() -> bytes:
    """Return the text in ASCII, with each stretch of white space cut to a single space."""
    if _has_documentation():
        from pydoc_data.topics import topics

        texts = [topics[name] for name in sorted(topics)]
    else:
        texts = [inspect.getsource(module) for module in (argparse, inspect, logging)]
    words = " ".join(texts).split()
    return " ".join(words).encode("ascii", "ignore")
