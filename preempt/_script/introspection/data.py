"""The introspection that `preempt._data` needs in order to follow the script's loaders.

It looks into Python generators, into the heap, and into the source of datasets. These functions are here so
that all code which depends on the interpreter's internals stays in one package.
"""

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

from preempt._script.introspection.source import last_name, names

_SHUFFLING_CALLS = {"shuffle", "permutation", "permuted", "randperm", "sample"}


# Python generators. A generator that has ended has no frame.


def variables_of(generator: Any) -> dict[str, Any]:
    """The local variables of a generator. They are empty once it has ended."""
    frame = generator.gi_frame
    if frame is None:
        return {}
    return dict(frame.f_locals)


def globals_used_by(generator: Any) -> list[Any]:
    """The values of the global variables that a generator's code names."""
    frame = generator.gi_frame
    if frame is None:
        return []
    namespace = frame.f_globals
    return [namespace[name] for name in generator.gi_code.co_names if name in namespace]


def instruction_of(generator: Any) -> int:
    """The offset in its bytecode at which a generator waits, or -1 if it has ended."""
    frame = generator.gi_frame
    if frame is None:
        return -1
    return int(frame.f_lasti)


def iterators_in(iterator: Any) -> list[Any]:
    """The iterators that a generator's `for` loops read from, or that a built-in such as `zip` reads from.

    No variable holds these, so we ask the garbage collector.
    """
    frame = getattr(iterator, "gi_frame", None)
    held = gc.get_referents(iterator, frame)  # In Python 3.10, it is the frame that holds them.
    held += [item for each in held if type(each) is tuple for item in each]
    return [each for each in held if hasattr(type(each), "__next__")]


def call_behind(generator: Any) -> Callable[[dict[str, Any]], Iterator[Any]] | None:
    """A function that makes this generator again, when it is given the result of `variables_of`.

    Returns None if the generator has been started, since its variables are then no longer its arguments.
    """
    if inspect.getgeneratorstate(generator) != inspect.GEN_CREATED:
        return None
    code = generator.gi_code
    namespace = generator.gi_frame.f_globals
    parameters = inspect.getargs(code)

    def call(variables: dict[str, Any]) -> Iterator[Any]:
        # A generator does not know its function, so we build one from its code and its closure.
        cells = tuple(types.CellType() for _ in code.co_freevars)
        for name, cell in zip(code.co_freevars, cells, strict=True):
            with contextlib.suppress(KeyError):  # The variable has no value yet.
                cell.cell_contents = variables[name]
        function = types.FunctionType(code, namespace, closure=cells)

        args = [variables[name] for name in parameters.args[: code.co_argcount]]
        kwargs = {name: variables[name] for name in parameters.args[code.co_argcount :]}
        more_args = variables.get(parameters.varargs or "", ())
        more_kwargs = variables.get(parameters.varkw or "", {})
        made: Iterator[Any] = function(*args, *more_args, **kwargs, **more_kwargs)
        return made

    return call


# The heap.


def instances_of(kind: type) -> list[Any]:
    """All instances of a class that is written in Python, and of its subclasses.

    Each such instance refers to its class, so the garbage collector can list them.
    """
    classes = [kind]
    for cls in classes:  # The list grows as we go.
        classes += type.__subclasses__(cls)
    return [each for each in gc.get_referrers(*classes) if issubclass(type(each), kind)]


# The source of datasets.


def shards_after_shuffling(code: list[types.CodeType], *, attribute: str = "", module: str = "") -> bool:
    """Whether one of these functions draws a random order, and then takes every nth item of it.

    This is needed only for runs that began under release 0.2, whose workers' seeds depend on the answer.

    Args:
        code: The functions that load the data.
        attribute: Ask about the random generator that the dataset has in this attribute.
        module: Ask about the global generator of this module instead. It is a regular expression.
    """
    functions = [list(_in_order_of_evaluation(_parse(each))) for each in code]
    nodes = [node for function in functions for node in function]
    if module and _sets_a_seed(nodes):
        return False
    holders = _names_set_from(attribute, nodes)

    for function in functions:
        has_shuffled = False
        for node in function:
            if _draws_an_order(node, holders, module):
                has_shuffled = True
            elif _takes_every_nth(node):
                if has_shuffled:
                    return True
                break  # This function shards first.
    return False


def _sets_a_seed(nodes: list[ast.AST]) -> bool:
    return any(isinstance(node, ast.Call) and last_name(node) in ("seed", "manual_seed") for node in nodes)


def _names_set_from(attribute: str, nodes: list[ast.AST]) -> set[str]:
    """The attribute, and the variables that are worked out from it, such as a seed."""
    found = {attribute}
    for node in nodes:
        if isinstance(node, ast.Assign) and found & names(node.value):
            found |= {target.id for target in node.targets if isinstance(target, ast.Name)}
    return found


def _draws_an_order(node: ast.AST, holders: set[str], module: str) -> bool:
    """Whether the node shuffles with the global generator of `module`, or else with one of the `holders`."""
    if not isinstance(node, ast.Call) or last_name(node) not in _SHUFFLING_CALLS:
        return False
    if not module:
        return any(holders & names(part) for part in (node.func, *node.keywords))
    if any(keyword.arg == "generator" for keyword in node.keywords):
        return False
    return bool(re.fullmatch(rf"{module}\.\w+", ast.unparse(node.func)))


def _parse(code: types.CodeType) -> ast.AST:
    """The syntax tree of a function. It is empty if we cannot read the source."""
    if code.co_name == "<lambda>":
        return ast.Pass()
    try:
        # The source of a method is indented, and parses only as the body of something.
        return ast.parse("if True:\n" + textwrap.indent(inspect.getsource(code), " "))
    except (OSError, SyntaxError):
        return ast.Pass()


def _in_order_of_evaluation(node: ast.AST) -> Iterator[ast.AST]:
    """The nodes of a tree, each after its children. The `for` of a comprehension comes before its element."""
    for child in sorted(ast.iter_child_nodes(node), key=lambda each: not isinstance(each, ast.comprehension)):
        yield from _in_order_of_evaluation(child)
    yield node


def _takes_every_nth(node: ast.AST) -> bool:
    """Whether the node is `[i::n]`, `islice(x, i, None, n)`, `range(i, end, n)` or `k % n == i`.

    `i` must not be a constant, since it stands for the number of a worker or a rank.
    """
    offset: ast.AST | None = None
    if isinstance(node, ast.Slice) and node.step is not None:
        offset = node.lower
    elif isinstance(node, ast.Call) and (last_name(node), len(node.args)) in (("islice", 4), ("range", 3)):
        offset = node.args[-3]
    elif isinstance(node, ast.Compare) and isinstance(getattr(node.left, "op", None), ast.Mod):
        offset = node.comparators[0]
    return offset is not None and not isinstance(offset, ast.Constant)
