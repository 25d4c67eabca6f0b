"""The loop statements in the user's functions, as the source shows them."""

from __future__ import annotations

import ast
import dataclasses
import functools
from collections.abc import Collection, Iterator
from types import FrameType

from preempt._script import liveness, source
from preempt._script.source import SourceFile, last_name

RANGES = ("range", "trange", "count")
"""The calls that give a loop nothing but numbers."""
_PROGRESS_BARS = ("tqdm", "track", "progress_bar", "iter")
_WRAPPERS = (*RANGES, *_PROGRESS_BARS, "enumerate", "zip", "islice", "cycle")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)


@dataclasses.dataclass(frozen=True)
class Count:
    """A call that counts a loop's rounds, and would count from its start again in a resumed script."""

    call: ast.Call
    target: ast.expr | None
    """The variable that gets its number, unless it has none, or the loop's body overwrites that."""

    @property
    def kind(self) -> str:
        return last_name(self.call)


class Loop:
    """A `for` or a `while` statement."""

    def __init__(self, node: ast.For | ast.While, function: Function) -> None:
        self.node, self.function = node, function
        self.head = node.iter if isinstance(node, ast.For) else node.test
        self.is_while = isinstance(node, ast.While)
        self.targets = source.assigned_names(node.target) if isinstance(node, ast.For) else set()

    @functools.cached_property
    def text(self) -> str:
        if isinstance(self.node, ast.While):
            return f"while {ast.unparse(self.head)}:"
        return f"for {self.target_text} in {ast.unparse(self.head)}:"

    @property
    def target_text(self) -> str:
        target = getattr(self.node, "target", self.head)
        text = ast.unparse(target)
        return text[1:-1] if isinstance(target, ast.Tuple) else text

    @property
    def location(self) -> str:
        return f"{self.function.filename}:{self.node.lineno}"

    def head_has(self, line: int) -> bool:
        return self.node.lineno <= line <= (self.head.end_lineno or self.node.lineno)

    def has(self, line: int) -> bool:
        """Whether the line is in the head or in the body. An `else` clause runs after the loop."""
        return self.node.lineno <= line <= (self.node.body[-1].end_lineno or line)

    @functools.cached_property
    def assigned(self) -> set[str]:
        """The names that the body assigns."""
        return set().union(*map(source.assigned_names, self.node.body))

    @functools.cached_property
    def _stores(self) -> set[str]:
        """The text of each variable, attribute and item that the body assigns."""
        nodes = list(_own_nodes(self.node.body))
        private = (node.target for node in nodes if isinstance(node, ast.comprehension))
        in_comprehensions = {each for target in private for each in ast.walk(target)}
        stores = (node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store))
        return {ast.unparse(node) for node in stores if node not in in_comprehensions}

    @functools.cached_property
    def _guard_calls(self) -> set[str]:
        functions = (call.func for call in source.calls([self.node]))
        return {last_name(each) for each in functions if self.function.file.is_guards(each, last_name(each))}

    @functools.cached_property
    def may_train(self) -> bool:
        """Whether it takes steps, or calls something that may."""
        return self.function.file.uses_the_guard(self.node, self.function.file.training_functions)

    @property
    def is_the_guards(self) -> bool:
        """Whether its head calls `guard.epochs` or `guard.batches`."""
        file = self.function.file
        heads = source.calls([self.head])
        return any(file.is_guards(call.func, method) for call in heads for method in ("epochs", "batches"))

    def calls_guard(self, method: str) -> bool:
        return method in self._guard_calls

    @functools.cached_property
    def parts(self) -> list[tuple[ast.expr, ast.expr | None]]:
        """What the loop iterates, with all wrappers taken apart, and the variables that each part fills."""
        return list(self._parts(self.head, self.node.target)) if isinstance(self.node, ast.For) else []

    def _parts(self, node: ast.expr, target: ast.expr | None) -> Iterator[tuple[ast.expr, ast.expr | None]]:
        name, variables = last_name(node), getattr(target, "elts", [None] * 8)
        if isinstance(node, ast.Name):
            value = self.function.only_value(name)
            is_wrapper = isinstance(value, ast.Call) and last_name(value) in _WRAPPERS
            yield from self._parts(value, target) if value and is_wrapper else [(node, target)]
        elif not isinstance(node, ast.Call) or not node.args or name in RANGES:
            yield node, target
        elif name == "zip":
            for argument, variable in zip(node.args, variables, strict=False):
                yield from self._parts(argument, variable)
        elif name == "enumerate":
            yield node, variables[0]
            yield from self._parts(node.args[0], variables[-1])
        elif name in _PROGRESS_BARS:
            yield from self._parts(node.args[0], target)
        else:
            yield node, None
            if name in ("islice", "cycle") or last_name(node.args[0]) in ("enumerate", "zip"):
                yield from self._parts(node.args[0], target)

    @functools.cached_property
    def counts(self) -> list[Count]:
        """Those that the script does not work out from its progress by itself."""
        found = []
        for node, target in self.parts:
            if not isinstance(node, ast.Call) or last_name(node) not in (*RANGES, "enumerate", "islice"):
                continue
            is_the_guards = last_name(node) == "enumerate" and not node.args
            if not (is_the_guards or any(map(self.follows_progress, ends_of(node)))):
                is_kept = target is not None and last_name(target) and ast.unparse(target) not in self._stores
                found.append(Count(node, target if is_kept else None))
        return found

    @functools.cached_property
    def only_counts(self) -> bool:
        """Whether the loop gets nothing but numbers, each of which we can read from its variable."""
        readable = {count.call for count in self.counts if count.target is not None}
        return bool(self.parts) and all(node in readable for node, _ in self.parts)

    @functools.cached_property
    def finds_its_place(self) -> bool:
        """Whether the script itself skips the rounds that are done, or ends by the guard's count."""
        if self.follows_progress(self.head):
            return True
        for node in ast.walk(self.node):
            if not isinstance(node, ast.If):
                continue
            exits = {type(statement) for statement in node.body}
            if ast.Continue in exits and node in self.node.body and self.follows_progress(node.test):
                return True
            if exits & {ast.Break, ast.Return} and not self._reads_its_variables:
                counted = source.names(node.test) & self.assigned
                if self.follows_progress(node.test) or counted & self._incremented:
                    return True
        return False

    @property
    def _reads_its_variables(self) -> bool:
        loads = (each for statement in self.node.body for each in ast.walk(statement))
        read = {each.id for each in loads if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Load)}
        return bool(self.targets & read)

    @property
    def _incremented(self) -> set[str]:
        return {last_name(each.target) for each in ast.walk(self.node) if isinstance(each, ast.AugAssign)}

    @functools.cached_property
    def _deciding_names(self) -> set[str]:
        """Those in the tests that end the loop."""
        exits = (each for each in ast.walk(self.node) if isinstance(each, ast.If))
        tests = [self.head, *(each.test for each in exits if isinstance(each.body[-1], ast.Break))]
        return set().union(*map(source.names, tests))

    @property
    def counters(self) -> set[str]:
        """The variables that each round counts up, and that decide when the loop ends."""
        counted = (each.target for each in self.node.body if isinstance(each, ast.AugAssign))
        return set(map(last_name, counted)) & self._deciding_names

    @property
    def flags(self) -> set[str]:
        """The variables that the loop sets to true or false, and that decide when it ends."""
        assignments = (each for each in ast.walk(self.node) if isinstance(each, ast.Assign))
        truths = (each for each in assignments if _is_a_truth_value(each.value))
        return set().union(*map(source.assigned_names, truths)) & self._deciding_names

    def follows_progress(self, value: ast.expr) -> bool:
        return self.function.follows_progress(value, counted=self.assigned, unknown=self.targets)

    @property
    def can_skip_rounds(self) -> bool:
        """Whether we can have a resumed script go on in a later round."""
        return self.is_while or self.only_counts

    @functools.cached_property
    def block(self) -> list[ast.stmt]:
        """The statements among which it stands."""
        blocks = (getattr(node, "body", None) for node in self.function.nodes)
        return next(
            (each for each in blocks if isinstance(each, list) and self.node in each), self.function.body
        )


def _is_a_truth_value(node: ast.expr) -> bool:
    return isinstance(node, ast.Compare) or type(getattr(node, "value", None)) is bool


def ends_of(call: ast.Call) -> list[ast.expr]:
    """The arguments in which a script can allow for the rounds that are done, and we would do it twice."""
    if last_name(call) in ("range", "trange"):
        return call.args[:2][-1:]
    if last_name(call) == "count":
        return []
    return [*call.args[1:], *(each.value for each in call.keywords)]


class Function:
    """The statements of one function, or those at the top level of a file."""

    def __init__(self, body: list[ast.stmt], file: SourceFile, filename: str) -> None:
        self.body, self.file, self.filename = body, file, filename
        self.nodes = list(_own_nodes(body))
        found = (node for node in self.nodes if isinstance(node, ast.For | ast.While))
        self.loops = [Loop(node, self) for node in sorted(found, key=lambda node: node.lineno)]
        self._live: dict[int, set[str]] = {}

    def loops_at(self, line: int) -> list[Loop]:
        """Outermost first."""
        return [loop for loop in self.loops if loop.has(line)]

    @functools.cached_property
    def assigned(self) -> list[str]:
        stores = (node for node in self.nodes if isinstance(node, ast.Name))
        return [node.id for node in stores if isinstance(node.ctx, ast.Store)]

    @functools.cached_property
    def counting_calls(self) -> list[ast.Call]:
        found = (node for node in self.nodes if isinstance(node, ast.Call) and node.args)
        return [call for call in found if last_name(call) in ("enumerate", "islice", "zip", "cycle")]

    @property
    def counts_something(self) -> bool:
        return any(isinstance(node, ast.AugAssign) for node in self.nodes)

    def only_value(self, name: str) -> ast.expr | None:
        """What the function assigns to a variable, if it does so in one place only."""
        values = [value for value in self.file.origins.get(name, ()) if value in self.nodes]
        return values[0] if len(values) == self.assigned.count(name) == 1 else None

    def follows_progress(
        self, value: ast.expr, *, counted: Collection[str] = (), unknown: Collection[str] = ()
    ) -> bool:
        """Whether `guard.steps` goes into the value, or it leaves out as much as a loop has `counted`.

        We do not ask where the `unknown` names come from.
        """
        for node in self._ancestry(value, unknown):
            if self.file.is_guards(node, "steps"):
                return True
            is_difference = isinstance(node, ast.BinOp) and isinstance(node.op, ast.Sub)
            left_out = getattr(node, "right" if is_difference else "lower", None)
            if left_out and any(last_name(each) in counted for each in self._ancestry(left_out, unknown)):
                return True
        return False

    def _ancestry(self, value: ast.expr, unknown: Collection[str]) -> Iterator[ast.AST]:
        """The parts of an expression, and of all that is assigned to its names anywhere in the file."""
        pending: list[ast.AST] = [value]
        seen = set(unknown)
        for node in pending:
            yield node
            if last_name(node) not in seen:
                seen.add(last_name(node))
                pending += self.file.origins.get(last_name(node), ())
            if not isinstance(node, ast.Attribute):
                pending += ast.iter_child_nodes(node)

    def remade_after(self, line: int) -> set[str]:
        """The variables that the loop around this line assigns in each round, before it reads them."""
        for loop in self.loops_at(line)[:1]:
            definitions = [node for node in self.body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
            assignments = (node for node in loop.node.body if isinstance(node, ast.Assign))
            below = [node for node in assignments if node.lineno > line or loop.head_has(line)]
            assigned = set().union(*map(source.assigned_names, below))
            return assigned - liveness.live_names([*definitions, loop.node], line)
        return set()

    def live_at(self, line: int) -> set[str]:
        """The variables whose values the function may still read when it goes on from this line."""
        if line not in self._live:
            self._live[line] = liveness.live_names(self.body, line)
        return self._live[line]


@functools.lru_cache(maxsize=1024)
def _function(filename: str, name: str, first_line: int) -> Function:
    file = source.read(filename)
    if name == "<module>":
        return Function(file.tree.body, file, filename)
    for node in file.functions:
        begins_at = min([node.lineno, *(each.lineno for each in node.decorator_list)])
        if (node.name, begins_at) == (name, first_line):
            return Function(node.body, file, filename)
    return Function([], file, filename)


def function_of(frame: FrameType) -> Function:
    """It has no statements if there is no source, and for a lambda or a comprehension."""
    return _function(source.filename_of(frame), frame.f_code.co_name, frame.f_code.co_firstlineno)


def _own_nodes(body: list[ast.stmt]) -> Iterator[ast.AST]:
    pending: list[ast.AST] = list(body)
    for node in pending:
        yield node
        if not isinstance(node, _DEFINITIONS):
            pending += ast.iter_child_nodes(node)


def is_last_call(block: list[ast.stmt], line: int) -> bool:
    """Whether nothing in the block runs after the call on this line has returned. If in doubt, no."""
    on_line = [statement for statement in block if source.spans(statement, line)]
    if not on_line:
        return not block
    if on_line != block[-1:]:
        return False
    statement = on_line[0]
    if isinstance(statement, ast.Expr):
        return isinstance(statement.value, ast.Call) and len(source.calls([statement])) == 1
    if isinstance(statement, ast.If):
        return is_last_call(statement.body, line) or _is_last_in(statement.orelse, line)
    if isinstance(statement, ast.Try) and (statement.orelse or statement.finalbody):
        return False
    return isinstance(statement, ast.With | ast.Try) and is_last_call(statement.body, line)


def _is_last_in(block: list[ast.stmt], line: int) -> bool:
    return bool(block) and is_last_call(block, line)
