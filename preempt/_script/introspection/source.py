"""Reads the user's source files, for the facts that no object shows.

`read(filename)` gives a `SourceFile`, which answers questions such as "which names hold a reading of a
clock?" or "which arrays does this file write into?". A file that cannot be read counts as empty.

The questions go by names alone, and `x`, `self.x` and `state["x"]` all have the name `x`. That is coarse, so
each answer is used only together with what the running script shows.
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

from preempt._script.introspection import frames

_WRITING_INSTRUCTIONS = ("STORE_ATTR", "STORE_DEREF", "STORE_GLOBAL", "STORE_SUBSCR")
_COMMAND = "<python -c>"
"""Our file name for a script that was given on the command line."""
_CLOCKS = {"time", "monotonic", "perf_counter", "default_timer", "now", "utcnow"}
_CLOCKS |= {"time_ns", "monotonic_ns", "perf_counter_ns"}
_WRITE_THEIR_ARGUMENT = {"copyto", "put", "putmask", "place", "at", "shuffle"}
"""The functions, mostly NumPy's, that change their first argument in place."""
_WRITE_THEIR_OBJECT = {"append", "appendleft", "extend", "add", "update", "setdefault", "pop", "fill", "sort"}
"""The methods that change their object in place. So do torch's methods whose names end with `_`."""
_LOADING_METHODS = ("__getitem__", "__getitems__", "__iter__", "__next__", "set_epoch", "load_state_dict")
_TRAINING_METHODS = ("step", "should_stop", "epochs", "batches")
"""The methods of the guard that only training code calls."""
_GUARD_METHODS = {"resume", "epochs", "batches", "request_stop"}
"""An object on which the script calls one of these is taken for a guard."""


# Helpers for syntax trees.


def last_name(node: ast.AST | None) -> str:
    """The name `c` for `c`, `a.b.c`, `a["c"]`, and a call of one of them. Empty for any other node."""
    if isinstance(node, ast.Call):
        return last_name(node.func)
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
        return str(node.slice.value)
    return str(getattr(node, "attr", getattr(node, "id", "")))


def names(node: ast.AST) -> set[str]:
    """All names in this piece of code."""
    return {last_name(each) for each in ast.walk(node)} - {""}


def spans(node: ast.stmt | ast.expr, line: int) -> bool:
    """Whether the line is one of the node's lines."""
    return node.lineno <= line <= (node.end_lineno or node.lineno)


def calls(nodes: Iterable[ast.AST]) -> list[ast.Call]:
    """All calls in these pieces of code, at any depth."""
    return [each for node in nodes for each in ast.walk(node) if isinstance(each, ast.Call)]


def is_store(node: ast.AST) -> bool:
    """Whether the node is the target of an assignment."""
    return isinstance(getattr(node, "ctx", None), ast.Store)


def assigned_names(node: ast.AST) -> set[str]:
    """The names that this piece of code assigns."""
    return {last_name(each) for each in ast.walk(node) if is_store(each)} - {""}


def filled_names(node: ast.AST) -> set[str]:
    """The names that the code assigns, and those of the containers and arrays that it writes into."""
    found = assigned_names(node)
    for each in ast.walk(node):
        if not isinstance(each, ast.Attribute):  # `a.b = 1` fills `b`, and not all of `a`.
            found.update(name for name, depth in _writes(each) if depth == 1)
    return found


def value_of(node: ast.AST | None, frame: FrameType) -> Any:
    """The current value of a variable, an attribute or a dict's item. None for any other expression.

    This runs none of the user's code, so it gives a property and not the property's value.
    """
    if isinstance(node, ast.Name):
        return frames.variables(frame).get(node.id, frame.f_globals.get(node.id))
    if isinstance(node, ast.Attribute):
        return inspect.getattr_static(value_of(node.value, frame), node.attr, None)
    if isinstance(node, ast.Subscript):
        holder = value_of(node.value, frame)
        if issubclass(type(holder), dict):
            return dict.get(holder, last_name(node))
    return None


# Finding and reading the files.


def of_frame(frame: FrameType) -> SourceFile:
    """The source file whose code the frame is running."""
    return read(filename_of(frame))


def filename_of(frame: FrameType) -> str:
    """The name under which `read` finds the frame's source.

    Code does not always know its file. Where we have to guess, we use the guess only if that file compiles
    to the same code.
    """
    code = frame.f_code
    if code.co_filename == "<string>" and _outline(code) in _outlines_in(_COMMAND):
        return _COMMAND
    # submitit sends the script's functions through cloudpickle, which takes the file's name out of them.
    if code.co_filename == "<dynamic-code>":
        name = frame.f_globals.get("__file__")
        if isinstance(name, str) and _outline(code) in _outlines_in(name):
            return name
    return code.co_filename


def _outline(code: CodeType) -> tuple[Any, ...]:
    """A value that changes if the function is edited or moved, as it may be while its job is queued."""
    return code.co_name, code.co_code, code.co_names, code.co_varnames, tuple(code.co_lines())


@functools.lru_cache(maxsize=64)
def _outlines_in(filename: str) -> set[tuple[Any, ...]]:
    """The outlines of a file's top level and of all its functions."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = [compile(read(filename).tree, filename, "exec", dont_inherit=True)]
    for code in found:  # The list grows as we find nested functions.
        found += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return set(map(_outline, found))


def _lines_of(filename: str) -> list[str]:
    """The lines of a file, with their line ends."""
    if filename != _COMMAND:
        return linecache.getlines(filename)
    # `sys.argv` has only "-c" in place of the text. In `sys.orig_argv`, the text is at that same distance
    # from the end.
    text = "".join(sys.orig_argv[-len(sys.argv) :][:1])
    return text.splitlines(keepends=True)


@functools.lru_cache(maxsize=256)
def read(filename: str) -> SourceFile:
    """Parse a file. The result is empty if the file is missing or is not valid Python."""
    lines = _lines_of(filename)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python has shown these warnings when it compiled the file.
            return SourceFile(ast.parse("".join(lines)), lines)
    except (SyntaxError, ValueError, RecursionError):
        return SourceFile(ast.Module([], []), [])


@functools.lru_cache(maxsize=1024)
def set_by_handlers(filename: str) -> frozenset[str]:
    """The names that the file's signal handlers set.

    A flag such as `got_sigterm` is about one process. If it came back, the resumed job would stop at once.
    """
    if not any("signal(" in line for line in _lines_of(filename)):
        return frozenset()  # This spares us the parsing of most files.
    found: set[str] = set()
    for handler in _signal_handlers(read(filename)):
        found |= assigned_names(handler) - _own_variables(handler)
        for call in calls([handler]):
            if isinstance(call.func, ast.Attribute) and call.func.attr in _WRITE_THEIR_OBJECT:
                found.add(last_name(call.func.value))
    return frozenset(found)


def _signal_handlers(file: SourceFile) -> list[ast.AST]:
    """The lambdas and functions that the file passes to `signal.signal`."""
    passed = [call.args[1] for call in file.calls if last_name(call) == "signal" and len(call.args) > 1]
    passed_names = {last_name(argument) for argument in passed}
    lambdas = [argument for argument in passed if isinstance(argument, ast.Lambda)]
    functions = [function for function in file.functions if function.name in passed_names]
    return [*lambdas, *functions]


class SourceFile:
    """One parsed file. Each property is worked out when it is first asked for."""

    def __init__(self, tree: ast.Module, lines: list[str]) -> None:
        self.tree = tree
        self.lines = [line.strip() for line in lines]
        self.nodes = list(ast.walk(tree))
        self.calls = [node for node in self.nodes if isinstance(node, ast.Call)]
        self.functions = [node for node in self.nodes if isinstance(node, ast.FunctionDef)]

    # Names and their values.

    @functools.cached_property
    def all_names(self) -> set[str]:
        return names(self.tree)

    @functools.cached_property
    def origins(self) -> dict[str, list[ast.expr]]:
        """For each name: the expressions that its value may come from.

        These are assigned to the name, are passed for a parameter of that name, or are returned by a
        function of that name.
        """
        found = defaultdict(list)
        for node in self.nodes:
            for target, value in _assignments(node):
                found[last_name(target)].append(value)
            if isinstance(node, ast.keyword) and node.arg:
                found[node.arg].append(node.value)
        for function in self.functions:
            returns = [node for node in ast.walk(function) if isinstance(node, ast.Return)]
            found[function.name] += [each.value for each in returns if each.value is not None]
        for parameter, argument in self._positional_arguments():
            found[parameter].append(argument)
        found.pop("", None)
        return dict(found)

    def _positional_arguments(self) -> Iterator[tuple[str, ast.expr]]:
        """For the calls of this file's own functions: each positional argument, with its parameter's name."""
        by_name = {function.name: function for function in self.functions}
        for call in self.calls:
            function = by_name.get(last_name(call))
            if function is not None:
                parameters = [each.arg for each in function.args.args if each.arg != "self"]
                yield from zip(parameters, call.args, strict=False)

    @functools.cached_property
    def definitions(self) -> Counter[str]:
        """For each name: in how many places it is assigned, or is defined as a parameter or a function."""
        found = Counter(last_name(node) for node in self.nodes if is_store(node))
        found.update(node.arg for node in self.nodes if isinstance(node, ast.arg))
        found.update(function.name for function in self.functions)
        return found

    @functools.cached_property
    def constants(self) -> set[str]:
        """The names that are assigned only once, with a number or a text that stands in the source."""
        found = set()
        for name, values in self.origins.items():
            if self.definitions[name] == 1 and all(isinstance(value, ast.Constant) for value in values):
                found.add(name)
        return found

    @functools.cached_property
    def clocks(self) -> set[str]:
        """The names that hold a point in time. A difference of two is a duration, and is not among them."""
        found: set[str] = set()
        while True:  # One clock may be assigned from another, so repeat until nothing is added.
            more = set()
            for name, values in self.origins.items():
                if any(reads_a_clock(value, found) for value in values):
                    more.add(name)
            if more == found:
                return found
            found = more

    # The guard.

    @functools.cached_property
    def guards(self) -> set[str]:
        """The names under which the file knows its guard."""
        found = {"guard"}
        for call in self.calls:
            if isinstance(call.func, ast.Attribute) and call.func.attr in _GUARD_METHODS:
                found.add(last_name(call.func.value))
        return found

    def is_guards(self, node: ast.AST, attribute: str) -> bool:
        """Whether `node` is `guard.<attribute>`."""
        if not isinstance(node, ast.Attribute):
            return False
        return node.attr == attribute and last_name(node.value) in self.guards

    def uses_the_guard(self, node: ast.AST, through: Collection[str]) -> bool:
        """Whether the code steps or loops with the guard, passes it on, or calls a function in `through`."""
        for call in calls([node]):
            if last_name(call) in through:
                return True
            arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
            if any(last_name(argument) in self.guards for argument in arguments):
                return True
            if any(self.is_guards(call.func, method) for method in _TRAINING_METHODS):
                return True
        return False

    @functools.cached_property
    def training_functions(self) -> set[str]:
        """The names of the functions that use the guard, directly or through other functions of this file."""
        found: set[str] = set()
        while True:
            more = {function.name for function in self.functions if self.uses_the_guard(function, found)}
            if more <= found:
                return found
            found |= more

    @functools.cached_property
    def accumulates(self) -> bool:
        """Whether it calls `zero_grad` under an `if` that `guard.step()` is not under.

        The gradients of several batches may then be waiting at a safe point.
        """
        for node in self.nodes:
            if not isinstance(node, ast.If):
                continue
            zeroes_gradients = any(last_name(call) == "zero_grad" for call in calls([node]))
            if zeroes_gradients and not self.uses_the_guard(node, self.training_functions):
                return True
        return False

    # What the code changes.

    @functools.cached_property
    def shuffled(self) -> set[str]:
        """The names that are passed to a `shuffle` function."""
        return {last_name(call.args[0]) for call in self.calls if last_name(call) == "shuffle" and call.args}

    @functools.cached_property
    def advanced(self) -> set[str]:
        """The names of the iterators that `next()` is called on again and again, in a loop or a function."""
        found: set[str] = set()
        for node in self.nodes:
            if isinstance(node, ast.For | ast.While | ast.FunctionDef):
                nexts = [call for call in calls([node]) if last_name(call) == "next" and call.args]
                iterators = {last_name(call.args[0]) for call in nexts}
                found |= iterators - _own_variables(node)
        return {name for name in found if not self._starts_at_the_guards_count(name)}

    def _starts_at_the_guards_count(self, name: str) -> bool:
        """As in `itertools.count(guard.steps)`, which a resumed script makes correctly by itself."""
        parts = (part for value in self.origins.get(name, ()) for part in ast.walk(value))
        return any(self.is_guards(part, "steps") for part in parts)

    @functools.cached_property
    def writes(self) -> set[tuple[str, int]]:
        """The names whose contents are changed in place, each with the depth of the change inside it.

        `a[i] = 0` gives `("a", 1)`, and `a[i].count += 1` gives `("a", 2)`. A write through a tensor's `data`
        also gives the name `a.data`.
        """
        return {write for node in self.nodes for write in _writes(node)}

    @functools.cached_property
    def written_names(self) -> set[str]:
        """The names in `writes`, without their depths."""
        return {name for name, _ in self.writes}

    @functools.cached_property
    def only_indexed(self) -> set[str]:
        """The names that the code takes parts from, as in `x[i : i + 64]`, and never writes into."""
        indexed = {last_name(node.value) for node in self.nodes if isinstance(node, ast.Subscript)}
        return indexed - self.written_names

    @functools.cached_property
    def written_by_loading(self) -> set[str]:
        """The names that the file's datasets, samplers and loaders change as they give samples."""
        found: set[str] = set()
        for function in self._methods_reached_from(_LOADING_METHODS):
            found |= assigned_names(function)
            found |= {name for node in ast.walk(function) for name, _ in _writes(node)}
        return found

    @functools.cached_property
    def attributes_written_by_loading(self) -> set[str]:
        """Like `written_by_loading`, but only attributes of `self`, and also those of a data module."""
        found: set[str] = set()
        for function in self._methods_reached_from((*_LOADING_METHODS, "train_dataloader", "val_dataloader")):
            for node in ast.walk(function):
                written = {name for name, _ in _writes(node)}
                if "self" in written:
                    found |= written | {last_name(node)}
        return found

    def _methods_reached_from(self, first_methods: Iterable[str]) -> Iterator[ast.FunctionDef]:
        """The methods with these names, and all methods that they call on `self`."""
        methods = list(first_methods)
        for method in methods:  # The list grows as we go.
            for function in self.functions:
                if function.name != method:
                    continue
                yield function
                on_self = [call for call in calls([function]) if ast.unparse(call.func).startswith("self.")]
                methods += set(map(last_name, on_self)).difference(methods)


def _own_variables(node: ast.AST) -> set[str]:
    """The local variables of a function, which it makes anew in each call. Empty for any other node."""
    if not isinstance(node, ast.FunctionDef):
        return set()
    assigned: set[str] = set()
    declared_outer: set[str] = set()
    for each in ast.walk(node):
        if isinstance(each, ast.Global | ast.Nonlocal):
            declared_outer.update(each.names)
        elif isinstance(each, ast.Name) and is_store(each):
            assigned.add(each.id)
    return assigned - declared_outer


def _assignments(node: ast.AST) -> Iterator[tuple[ast.expr, ast.expr]]:
    """The pairs of a target and its value, if the node assigns something. `a, b = 1, 2` gives two pairs."""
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
    """Whether the expression is a point in time. `known` has the names that are known to hold one."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
        return reads_a_clock(node.left, known) or reads_a_clock(node.right, known)
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Sub):
        # A clock minus a clock is a duration. The right side may be a clock that is not known yet, so only
        # a constant is safe there.
        return reads_a_clock(node.left, known) and isinstance(node.right, ast.Constant)
    if isinstance(node, ast.Call) and last_name(node) in _CLOCKS:
        return True
    return last_name(node) in known


def _writes(node: ast.AST) -> Iterator[tuple[str, int]]:
    """What this one node changes in place. See `SourceFile.writes`."""
    if isinstance(node, ast.Subscript | ast.Attribute) and isinstance(node.ctx, ast.Store):
        yield from _names_with_depths(node.value)
    elif isinstance(node, ast.AugAssign):
        yield from _names_with_depths(node.target)
    elif isinstance(node, ast.keyword) and node.arg == "out":
        yield from _names_with_depths(node.value)
    elif isinstance(node, ast.Call):
        name = last_name(node)
        if name in _WRITE_THEIR_ARGUMENT and node.args:
            yield from _names_with_depths(node.args[0])
        is_in_place_method = name in _WRITE_THEIR_OBJECT or name.endswith("_")
        if is_in_place_method and isinstance(node.func, ast.Attribute):
            yield from _names_with_depths(node.func.value)


def _names_with_depths(node: ast.expr) -> Iterator[tuple[str, int]]:
    """The names in a changed object such as `a.b[i]`, each with its distance from the change."""
    depth = 1
    suffix = ""
    while True:
        name = last_name(node)
        if name:
            yield name, depth
            yield name + suffix, depth
        if not isinstance(node, ast.Subscript | ast.Attribute):
            return
        if name == "data":
            suffix = ".data"
        node = node.value
        depth += 1


def may_change_something(function: Any) -> bool:
    """Whether a call of the user's function may do more than return a value. True if in doubt."""
    while isinstance(function, functools.partial):
        function = function.func
    code = getattr(function, "__code__", None)
    if code is None:  # It may be an object with a `__call__` method.
        code = getattr(type(function).__call__, "__code__", None)
    if code is None or {"next", "pop", "append", "print"} & set(code.co_names):
        return True
    return any(instruction.opname in _WRITING_INSTRUCTIONS for instruction in dis.get_instructions(code))
