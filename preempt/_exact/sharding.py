"""Whether a stream's workers rely on shuffling alike: each draws the same order, and takes its own part.

Seeded apart, such workers would give some samples twice and others never. Nothing but the stream's source
tells them from workers that shuffle a part which they have already.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterator
from typing import Any

from preempt._exact import parts, syntax

_ORDERS = {"shuffle", "permutation", "permuted", "randperm", "sample"}
_SHARDS = re.compile("worker|rank|shard|world|replica")


def loading_functions(dataset: Any) -> list[ast.FunctionDef]:
    return [
        node
        for code in parts.loading_code({"dataset": dataset})
        for node in syntax.nodes(code.co_filename)
        if isinstance(node, ast.FunctionDef)
        and min([node.lineno, *(each.lineno for each in node.decorator_list)]) == code.co_firstlineno
    ]


def mentions_shards(functions: list[ast.FunctionDef]) -> bool:
    return any(_SHARDS.search(name.lower()) for each in functions for name in syntax.names(each))


def shuffles_before_sharding(functions: list[ast.FunctionDef], attribute: str) -> bool | None:
    """For the generator in this attribute. None if it draws an order, and the source does not say of what."""
    holders = {attribute}  # Also the variables that are set from it, such as a seed.
    for node in (node for function in functions for node in _as_evaluated(function)):
        if isinstance(node, ast.Assign) and holders & syntax.names(node.value):
            holders |= {target.id for target in node.targets if isinstance(target, ast.Name)}

    def draws(call: ast.Call) -> bool:
        return any(holders & syntax.names(each) for each in (call.func, *call.keywords))

    return _verdict(functions, draws)


def shuffles_globally_before_sharding(functions: list[ast.FunctionDef], module: str) -> bool:
    """For the global generator of a module, given as a pattern."""

    def draws(call: ast.Call) -> bool:
        has_its_own = any(each.arg == "generator" for each in call.keywords)
        return not has_its_own and bool(re.fullmatch(rf"{module}\.\w+", ast.unparse(call.func)))

    seeds_itself = any({"seed", "manual_seed"} & _called(function) for function in functions)
    return not seeds_itself and bool(_verdict(functions, draws))


def _called(function: ast.FunctionDef) -> set[str]:
    return {syntax.last_name(node) for node in ast.walk(function) if isinstance(node, ast.Call)}


def _verdict(functions: list[ast.FunctionDef], draws: Callable[[ast.Call], bool]) -> bool | None:
    verdicts: set[bool | None] = set()
    for function in functions:
        events = ""
        for node in _as_evaluated(function):
            if isinstance(node, ast.Call) and syntax.last_name(node) in _ORDERS and draws(node):
                events += "o"  # An order is drawn.
            elif _takes_every_nth(node):
                events += "s"  # A shard is taken.
        if "o" in events:
            verdicts.add(True if re.match("o+s", events) else False if re.fullmatch("s+o+", events) else None)
    return True if True in verdicts else None if None in verdicts else False


def _takes_every_nth(node: ast.AST) -> bool:
    """`[i::n]`, `islice(x, i, None, n)`, `range(i, end, n)` or `k % n == i`, where `i` is no literal."""
    first: ast.AST | None = None
    if isinstance(node, ast.Slice) and node.step is not None:
        first = node.lower
    elif isinstance(node, ast.Call) and (syntax.last_name(node), len(node.args)) in (
        ("islice", 4),
        ("range", 3),
    ):
        first = node.args[-3]
    elif isinstance(node, ast.Compare) and isinstance(getattr(node.left, "op", None), ast.Mod):
        first = node.comparators[0]
    return first is not None and not isinstance(first, ast.Constant)


def _as_evaluated(node: ast.AST) -> Iterator[ast.AST]:
    children = ast.iter_child_nodes(node)
    for child in sorted(children, key=lambda each: not isinstance(each, ast.comprehension)):
        yield from _as_evaluated(child)
    yield node
