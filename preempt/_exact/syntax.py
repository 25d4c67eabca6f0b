"""Reads the user's source, for what no object tells. Code that has no source reads as empty."""

from __future__ import annotations

import ast
import functools
import linecache
import warnings


@functools.lru_cache(maxsize=16)
def nodes(filename: str) -> list[ast.AST]:
    """All nodes of a file, outer ones first."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The compiler has given them already.
            return list(ast.walk(ast.parse("".join(linecache.getlines(filename)))))
    except (SyntaxError, ValueError, RecursionError):
        return []


def last_name(node: ast.AST | None) -> str:
    """`c` for `c`, `a.b.c`, `a["c"]` and a call of one of them."""
    if isinstance(node, ast.Call):
        return last_name(node.func)
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
        return str(node.slice.value)
    return str(getattr(node, "attr", getattr(node, "id", "")))


def names(node: ast.AST) -> set[str]:
    return {last_name(each) for each in ast.walk(node)} - {""}


def spans(node: ast.stmt | ast.expr, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)
