"""Reads the user's source files, for what no object tells. A file that cannot be read counts as empty.

The questions here go by names alone, and `x`, `self.x` and `state["x"]` all have the name `x`. That is
coarse, so each answer is used only together with what the running script shows.
"""

from __future__ import annotations

import ast
import dis
import functools
import inspect
import linecache
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from types import CodeType, FrameType
from typing import Any

from preempt._script import frames

_WRITES = ("STORE_ATTR", "STORE_DEREF", "STORE_GLOBAL", "STORE_SUBSCR")
_COMMAND = "<python -c>"
_CLOCKS = {"time", "monotonic", "perf_counter", "default_timer", "now", "utcnow"}
_CLOCKS |= {"time_ns", "monotonic_ns", "perf_counter_ns"}
_WRITE_THEIR_ARGUMENT = {"copyto", "put", "putmask", "place", "at", "shuffle"}
_WRITE_THEIR_OBJECT = {"append", "appendleft", "extend", "add", "update", "setdefault", "pop", "fill", "sort"}
_LOADING_METHODS = ("__getitem__", "__getitems__", "__iter__", "__next__", "set_epoch", "load_state_dict")
_TRAINING_METHODS = ("step", "should_stop", "epochs", "batches")
_GUARD_METHODS = {"resume", "epochs", "batches", "request_stop"}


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


def calls(nodes: Iterable[ast.AST]) -> list[ast.Call]:
    return [each for node in nodes for each in ast.walk(node) if isinstance(each, ast.Call)]


def assigned_names(node: ast.AST) -> set[str]:
    stores = (each for each in ast.walk(node) if isinstance(getattr(each, "ctx", None), ast.Store))
    return set(map(last_name, stores)) - {""}


def filled_names(node: ast.AST) -> set[str]:
    """The names that the code assigns, and those of the containers and arrays that it writes into."""
    writers = (each for each in ast.walk(node) if not isinstance(each, ast.Attribute))
    return assigned_names(node) | {name for each in writers for name, depth in _writes(each) if depth == 1}


def value_of(node: ast.AST | None, frame: FrameType) -> Any:
    """What a variable, an attribute or a dict's item holds, or None. It runs none of the user's code."""
    if isinstance(node, ast.Name):
        return frames.variables(frame).get(node.id, frame.f_globals.get(node.id))
    if isinstance(node, ast.Attribute):
        return inspect.getattr_static(value_of(node.value, frame), node.attr, None)
    if isinstance(node, ast.Subscript):
        holder = value_of(node.value, frame)
        return dict.get(holder, last_name(node)) if issubclass(type(holder), dict) else None
    return None


def filename_of(frame: FrameType) -> str:
    """submitit sends the script's functions through cloudpickle, which takes the file's name out of them."""
    code, name = frame.f_code, frame.f_globals.get("__file__")
    if code.co_filename == "<string>" and _outline(code) in _outlines_in(_COMMAND):
        return _COMMAND
    is_sent = code.co_filename == "<dynamic-code>" and isinstance(name, str)
    return str(name) if is_sent and _outline(code) in _outlines_in(name) else code.co_filename


def _outline(code: CodeType) -> tuple[Any, ...]:
    """It differs if the function has been edited or moved while its job waited in the queue."""
    return code.co_name, code.co_code, code.co_names, code.co_varnames, tuple(code.co_lines())


@functools.lru_cache(maxsize=64)
def _outlines_in(filename: str) -> set[tuple[Any, ...]]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = [compile(read(filename).tree, filename, "exec", dont_inherit=True)]
    for code in found:
        found += (each for each in code.co_consts if isinstance(each, CodeType))
    return set(map(_outline, found))


def _lines_of(filename: str) -> list[str]:
    if filename != _COMMAND:
        return linecache.getlines(filename)
    # `sys.argv` lacks the text, which comes just before the script's own arguments.
    return "".join(sys.orig_argv[-len(sys.argv) :][:1]).splitlines(keepends=True)


@functools.lru_cache(maxsize=256)
def read(filename: str) -> SourceFile:
    lines = _lines_of(filename)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The compiler has given them already.
            return SourceFile(ast.parse("".join(lines)), lines)
    except (SyntaxError, ValueError, RecursionError):
        return SourceFile(ast.Module([], []), [])


@functools.lru_cache(maxsize=1024)
def set_by_handlers(filename: str) -> frozenset[str]:
    """The flags that the file's signal handlers set. They are about one process, and must not come back."""
    if not any("signal(" in line for line in _lines_of(filename)):
        return frozenset()
    file = read(filename)
    given = [call.args[1] for call in file.calls if last_name(call) == "signal" and call.args[1:]]
    handlers: list[ast.AST] = [each for each in given if isinstance(each, ast.Lambda)]
    handlers += (each for each in file.functions if each.name in map(last_name, given))
    found: set[str] = set()
    for handler in handlers:
        found |= assigned_names(handler) - _own_variables(handler)
        for call in calls([handler]):
            if isinstance(call.func, ast.Attribute) and call.func.attr in _WRITE_THEIR_OBJECT:
                found.add(last_name(call.func.value))
    return frozenset(found)


class SourceFile:
    """Each property is worked out when it is first asked for."""

    def __init__(self, tree: ast.Module, lines: list[str]) -> None:
        self.tree, self.lines = tree, [line.strip() for line in lines]
        self.nodes = list(ast.walk(tree))
        self.calls = [node for node in self.nodes if isinstance(node, ast.Call)]
        self.functions = [node for node in self.nodes if isinstance(node, ast.FunctionDef)]

    @functools.cached_property
    def origins(self) -> dict[str, list[ast.expr]]:
        """For each name: what is assigned to it, passed for it, or returned by a function of that name."""
        found = defaultdict(list)
        for node in self.nodes:
            for target, value in _assignments(node):
                found[last_name(target)].append(value)
            if isinstance(node, ast.keyword) and node.arg:
                found[node.arg].append(node.value)
        for function in self.functions:
            returns = (each.value for each in ast.walk(function) if isinstance(each, ast.Return))
            found[function.name] += filter(None, returns)
        by_name = {function.name: function for function in self.functions}
        for call in self.calls:
            if last_name(call) in by_name:
                parameters = [each.arg for each in by_name[last_name(call)].args.args if each.arg != "self"]
                for parameter, argument in zip(parameters, call.args, strict=False):
                    found[parameter].append(argument)
        found.pop("", None)
        return dict(found)

    @functools.cached_property
    def definitions(self) -> Counter[str]:
        """For each name: in how many places it is assigned, or is defined as a function or a parameter."""
        stores = (node for node in self.nodes if isinstance(getattr(node, "ctx", None), ast.Store))
        parameters = (node.arg for node in self.nodes if isinstance(node, ast.arg))
        return Counter([*map(last_name, stores), *parameters, *(each.name for each in self.functions)])

    @functools.cached_property
    def clocks(self) -> set[str]:
        """The names that hold a point in time. The difference of two is a duration, and is not among them."""
        found: set[str] = set()
        while True:
            more = {
                name
                for name, values in self.origins.items()
                if any(reads_a_clock(value, found) for value in values)
            }
            if not more > found:
                return found
            found = more

    @functools.cached_property
    def guards(self) -> set[str]:
        """The names under which the file knows its guard."""
        receivers = (call.func for call in self.calls if last_name(call) in _GUARD_METHODS)
        return {"guard", *(last_name(each.value) for each in receivers if isinstance(each, ast.Attribute))}

    def is_guards(self, node: ast.AST, attribute: str) -> bool:
        """Whether `node` is `guard.<attribute>`."""
        is_match = isinstance(node, ast.Attribute) and node.attr == attribute
        return is_match and last_name(getattr(node, "value", None)) in self.guards

    def uses_the_guard(self, node: ast.AST, through: Collection[str]) -> bool:
        """Whether the code steps or loops with the guard, passes it on, or calls a function in `through`."""
        for call in calls([node]):
            arguments = [*call.args, *(each.value for each in call.keywords)]
            if last_name(call) in through or not self.guards.isdisjoint(map(last_name, arguments)):
                return True
            if any(self.is_guards(call.func, method) for method in _TRAINING_METHODS):
                return True
        return False

    @functools.cached_property
    def training_functions(self) -> set[str]:
        """The names of the functions that use the guard, by themselves or through others of this file."""
        found: set[str] = set()
        while more := {each.name for each in self.functions if self.uses_the_guard(each, found)} - found:
            found |= more
        return found

    @functools.cached_property
    def accumulates(self) -> bool:
        """Whether it zeroes gradients under a condition that `guard.step()` is not under."""
        conditions = (node for node in self.nodes if isinstance(node, ast.If))
        zeroing = (node for node in conditions if "zero_grad" in map(last_name, calls([node])))
        return any(not self.uses_the_guard(node, self.training_functions) for node in zeroing)

    @functools.cached_property
    def shuffled(self) -> set[str]:
        return {last_name(call.args[0]) for call in self.calls if last_name(call) == "shuffle" and call.args}

    @functools.cached_property
    def advanced(self) -> set[str]:
        """The names of the iterators that `next()` is called on again and again."""
        found: set[str] = set()
        for node in self.nodes:
            if isinstance(node, ast.For | ast.While | ast.FunctionDef):
                nexts = (call for call in calls([node]) if last_name(call) == "next" and call.args)
                iterators = {last_name(call.args[0]) for call in nexts}
                found |= iterators - _own_variables(node)
        return {name for name in found if not self._starts_at_the_guards_count(name)}

    def _starts_at_the_guards_count(self, name: str) -> bool:
        parts = (each for value in self.origins.get(name, ()) for each in ast.walk(value))
        return any(self.is_guards(each, "steps") for each in parts)

    @functools.cached_property
    def writes(self) -> set[tuple[str, int]]:
        """The names whose contents are changed in place, each with the number of indices down to the change.

        `a[i] = 0` gives `("a", 1)`, and `a[i].count += 1` gives `("a", 2)`. A write through a tensor's `data`
        also gives the name `a.data`.
        """
        return {write for node in self.nodes for write in _writes(node)}

    @functools.cached_property
    def written_by_loading(self) -> set[str]:
        """The names that the file's datasets, samplers and loaders change as they give samples."""
        found: set[str] = set()
        for function in self._called_from(_LOADING_METHODS):
            found |= assigned_names(function)
            found |= {name for node in ast.walk(function) for name, _ in _writes(node)}
        return found

    @functools.cached_property
    def attributes_written_by_loading(self) -> set[str]:
        """The same for the attributes of `self` alone, and also for the methods of a data module."""
        found: set[str] = set()
        for function in self._called_from((*_LOADING_METHODS, "train_dataloader", "val_dataloader")):
            for node in ast.walk(function):
                written = {name for name, _ in _writes(node)}
                if "self" in written:
                    found |= written | {last_name(node)}
        return found

    def _called_from(self, first_methods: Iterable[str]) -> Iterator[ast.FunctionDef]:
        """The methods of these names, and those that they call on `self`."""
        methods = list(first_methods)
        for method in methods:
            for function in (each for each in self.functions if each.name == method):
                yield function
                own_calls = (call for call in calls([function]) if ast.unparse(call.func).startswith("self."))
                methods += set(map(last_name, own_calls)).difference(methods)

    @functools.cached_property
    def all_names(self) -> set[str]:
        return names(self.tree)

    @functools.cached_property
    def constants(self) -> set[str]:
        """The names that are assigned only once, and then a number or a text that stands in the source."""
        once = (name for name in self.origins if self.definitions[name] == 1)
        return {name for name in once if all(isinstance(each, ast.Constant) for each in self.origins[name])}

    @functools.cached_property
    def only_indexed(self) -> set[str]:
        """The names that the code takes parts from, as in `x[i : i + 64]`, and never writes into."""
        reads = (node for node in self.nodes if isinstance(node, ast.Subscript))
        return {last_name(node.value) for node in reads} - {name for name, _ in self.writes}


def _own_variables(node: ast.AST) -> set[str]:
    """Those that a function makes anew in each call."""
    if not isinstance(node, ast.FunctionDef):
        return set()
    inner = list(ast.walk(node))
    outer = {name for each in inner if isinstance(each, ast.Global | ast.Nonlocal) for name in each.names}
    return {each.id for each in inner if isinstance(each, ast.Name) and type(each.ctx) is ast.Store} - outer


def _assignments(node: ast.AST) -> Iterator[tuple[ast.expr, ast.expr]]:
    """Pairs of a target and its value. `a, b = 1, 2` gives two."""
    if isinstance(node, ast.Assign):
        pairs = [(target, node.value) for target in node.targets]
    elif isinstance(node, ast.AnnAssign | ast.NamedExpr) and node.value is not None:
        pairs = [(node.target, node.value)]
    elif isinstance(node, ast.withitem) and node.optional_vars is not None:
        pairs = [(node.optional_vars, node.context_expr)]
    else:
        return
    for target, value in pairs:
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
            yield from zip(target.elts, value.elts, strict=False)
        else:
            yield target, value


def reads_a_clock(node: ast.expr, known: set[str]) -> bool:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
        return reads_a_clock(node.left, known) or reads_a_clock(node.right, known)
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Sub):
        # Only a constant is sure to be no clock: we may not have met the other name yet.
        return reads_a_clock(node.left, known) and isinstance(node.right, ast.Constant)
    if isinstance(node, ast.Call) and last_name(node) in _CLOCKS:
        return True
    return last_name(node) in known


def _writes(node: ast.AST) -> Iterator[tuple[str, int]]:
    if isinstance(node, ast.Subscript | ast.Attribute) and isinstance(node.ctx, ast.Store):
        yield from _chain(node.value)
    elif isinstance(node, ast.AugAssign):
        yield from _chain(node.target)
    elif isinstance(node, ast.keyword) and node.arg == "out":
        yield from _chain(node.value)
    elif isinstance(node, ast.Call):
        name = last_name(node)
        if name in _WRITE_THEIR_ARGUMENT and node.args:
            yield from _chain(node.args[0])
        if isinstance(node.func, ast.Attribute) and (name in _WRITE_THEIR_OBJECT or name.endswith("_")):
            yield from _chain(node.func.value)


def _chain(node: ast.expr) -> Iterator[tuple[str, int]]:
    """The names in `a.b[i]`, from the end, each with its distance from the change."""
    depth, suffix = 1, ""
    while True:
        if last_name(node):
            yield last_name(node), depth
            yield last_name(node) + suffix, depth
        if not isinstance(node, ast.Subscript | ast.Attribute):
            return
        if last_name(node) == "data":
            suffix = ".data"
        node, depth = node.value, depth + 1


def may_change_something(function: Any) -> bool:
    """Whether a call of the user's function may do more than return a value."""
    while isinstance(function, functools.partial):
        function = function.func
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    if code is None or {"next", "pop", "append", "print"} & set(code.co_names):
        return True
    return any(each.opname in _WRITES for each in dis.get_instructions(code))
