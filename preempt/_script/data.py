"""The looks into the script that following its data needs: at generators, source and the heap."""

from __future__ import annotations

import ast
import contextlib
import gc
import inspect
import re
import textwrap
import types
from collections.abc import Callable, Iterator
from typing import Any

from preempt._script.source import last_name, names

_ORDERS = {"shuffle", "permutation", "permuted", "randperm", "sample"}


def variables_of(generator: Any) -> dict[str, Any]:
    """The local variables of a generator that has not ended."""
    frame = generator.gi_frame
    return {} if frame is None else dict(frame.f_locals)


def globals_used_by(generator: Any) -> list[Any]:
    frame = generator.gi_frame
    scope = {} if frame is None else frame.f_globals
    return [scope[name] for name in generator.gi_code.co_names if name in scope]


def instruction_of(generator: Any) -> int:
    """Where in its code a generator waits."""
    frame = generator.gi_frame
    return -1 if frame is None else int(frame.f_lasti)


def iterators_in(iterator: Any) -> list[Any]:
    """What a generator's `for` loops read from, or a built-in such as `zip`. No variable holds these."""
    frame = getattr(iterator, "gi_frame", None)
    held = gc.get_referents(iterator, frame)  # Up to Python 3.10 the frame holds them.
    held += [item for each in held if type(each) is tuple for item in each]
    return [each for each in held if hasattr(type(each), "__next__")]


def call_behind(generator: Any) -> Callable[[dict[str, Any]], Iterator[Any]] | None:
    """A function that makes this generator again from `variables_of` it. None if it has been started."""
    if inspect.getgeneratorstate(generator) != inspect.GEN_CREATED:
        return None
    code, scope = generator.gi_code, generator.gi_frame.f_globals
    parameters = inspect.getargs(code)

    def call(variables: dict[str, Any]) -> Iterator[Any]:
        cells = tuple(types.CellType() for _ in code.co_freevars)
        for name, cell in zip(code.co_freevars, cells, strict=True):
            with contextlib.suppress(KeyError):  # The variable has no value yet.
                cell.cell_contents = variables[name]
        args = [variables[name] for name in parameters.args[: code.co_argcount]]
        kwargs = {name: variables[name] for name in parameters.args[code.co_argcount :]}
        more_args, more_kwargs = (
            variables.get(parameters.varargs or "", ()),
            variables.get(parameters.varkw or "", {}),
        )
        function = types.FunctionType(code, scope, closure=cells)
        made: Iterator[Any] = function(*args, *more_args, **kwargs, **more_kwargs)
        return made

    return call


def instances_of(kind: type) -> list[Any]:
    """All objects of a class that is written in Python, found through their links to the class."""
    kinds = [kind]
    for each in kinds:
        kinds += type.__subclasses__(each)
    return [each for each in gc.get_referrers(*kinds) if issubclass(type(each), kind)]


def shards_after_shuffling(code: list[types.CodeType], *, attribute: str = "", module: str = "") -> bool:
    """Whether loading draws an order and then takes every nth item of it.

    The order is drawn from the generator in `attribute`, or from the global one of `module`, a pattern.
    This only serves runs that began under release 0.2, whose workers' seeds depend on the answer.
    """
    functions = [list(_as_evaluated(tree)) for tree in map(_parse, code)]
    nodes = [node for function in functions for node in function]
    if module and any(
        last_name(node) in ("seed", "manual_seed") for node in nodes if isinstance(node, ast.Call)
    ):
        return False
    holders = {attribute}  # Also the variables that are set from it, such as a seed.
    for node in nodes:
        if isinstance(node, ast.Assign) and holders & names(node.value):
            holders |= {target.id for target in node.targets if isinstance(target, ast.Name)}

    def draws_an_order(node: ast.AST) -> bool:
        if not isinstance(node, ast.Call) or last_name(node) not in _ORDERS:
            return False
        if not module:
            return any(holders & names(each) for each in (node.func, *node.keywords))
        has_its_own = any(each.arg == "generator" for each in node.keywords)
        return not has_its_own and bool(re.fullmatch(rf"{module}\.\w+", ast.unparse(node.func)))

    for function in functions:
        events = [draws_an_order(node) for node in function if draws_an_order(node) or _takes_every_nth(node)]
        if events and events[0] and not all(events):
            return True
    return False


def _parse(code: types.CodeType) -> ast.AST:
    with contextlib.suppress(OSError, SyntaxError):
        if code.co_name != "<lambda>":
            return ast.parse("if True:\n" + textwrap.indent(inspect.getsource(code), " "))
    return ast.Pass()


def _as_evaluated(node: ast.AST) -> Iterator[ast.AST]:
    for child in sorted(ast.iter_child_nodes(node), key=lambda each: not isinstance(each, ast.comprehension)):
        yield from _as_evaluated(child)
    yield node


def _takes_every_nth(node: ast.AST) -> bool:
    """`[i::n]`, `islice(x, i, None, n)`, `range(i, end, n)` or `k % n == i`, where `i` is no literal."""
    first: ast.AST | None = None
    if isinstance(node, ast.Slice) and node.step is not None:
        first = node.lower
    elif isinstance(node, ast.Call) and (last_name(node), len(node.args)) in (("islice", 4), ("range", 3)):
        first = node.args[-3]
    elif isinstance(node, ast.Compare) and isinstance(getattr(node.left, "op", None), ast.Mod):
        first = node.comparators[0]
    return first is not None and not isinstance(first, ast.Constant)
