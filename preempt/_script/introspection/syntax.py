"""The user's functions and the loop statements in them, as the source shows them.

`function_of(frame)` gives the `Function` that a frame is running, and that has a `Loop` for each `for` and
`while` statement. A `Loop` answers the questions that a resume asks: what counts its rounds, whether it can
begin in a later round, and which variables decide when it ends.

The *head* of a loop is the expression after `in` or `while`. A *round* is one run of its body.
"""

from __future__ import annotations

import ast
import dataclasses
import functools
from collections.abc import Collection, Iterator
from types import FrameType
from typing import TypeGuard

from preempt._script.introspection import liveness, source
from preempt._script.introspection.source import SourceFile, last_name

RANGES = ("range", "trange", "count")
"""The calls that give a loop nothing but numbers."""
_PROGRESS_BARS = ("tqdm", "track", "progress_bar", "iter")
"""The calls that pass on the items of their first argument unchanged."""
_WRAPPERS = (*RANGES, *_PROGRESS_BARS, "enumerate", "zip", "islice", "cycle")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
_MOST_ZIPPED = 8

_LoopPart = tuple[ast.expr, ast.expr | None]
"""Something that a loop iterates, and the loop variable that gets its items, if there is one."""


@dataclasses.dataclass(frozen=True)
class Count:
    """A call such as `range(n)` that counts a loop's rounds, and would start again in a resumed script."""

    call: ast.Call
    target: ast.expr | None
    """The variable that holds its number. None if there is none, or if the loop's body overwrites it."""

    @property
    def kind(self) -> str:
        """The name of the function that is called."""
        return last_name(self.call)


class Loop:
    """A `for` or a `while` statement."""

    def __init__(self, node: ast.For | ast.While, function: Function) -> None:
        self.node = node
        self.function = function
        self.is_while = isinstance(node, ast.While)
        self.targets: set[str] = set()
        """The names of the loop variables."""
        if isinstance(node, ast.For):
            self.head = node.iter
            self.targets = source.assigned_names(node.target)
        else:
            self.head = node.test

    # Its text and its lines.

    @functools.cached_property
    def text(self) -> str:
        """The first line of the statement, in a standard format. Checkpoints name the loop by it."""
        if isinstance(self.node, ast.While):
            return f"while {ast.unparse(self.head)}:"
        return f"for {self.target_text} in {ast.unparse(self.head)}:"

    @property
    def target_text(self) -> str:
        """The loop variables as people write them: `x, y`, without parentheses."""
        target = getattr(self.node, "target", self.head)
        text = ast.unparse(target)
        return text[1:-1] if isinstance(target, ast.Tuple) else text

    @property
    def location(self) -> str:
        """The file and the line, for messages."""
        return f"{self.function.filename}:{self.node.lineno}"

    def head_has(self, line: int) -> bool:
        return self.node.lineno <= line <= (self.head.end_lineno or self.node.lineno)

    def has(self, line: int) -> bool:
        """Whether the line is in the head or in the body. An `else` clause does not count."""
        return self.node.lineno <= line <= (self.node.body[-1].end_lineno or line)

    @functools.cached_property
    def block(self) -> list[ast.stmt]:
        """The list of statements that this loop is one of."""
        for node in self.function.nodes:
            body = getattr(node, "body", None)
            if isinstance(body, list) and self.node in body:
                return body
        return self.function.body

    # What it has to do with the guard.

    @functools.cached_property
    def may_train(self) -> bool:
        """Whether it takes steps, or calls something that may."""
        file = self.function.file
        return file.uses_the_guard(self.node, file.training_functions)

    @property
    def is_the_guards(self) -> bool:
        """Whether its head calls `guard.epochs` or `guard.batches`."""
        return not self._guard_methods_in(self.head).isdisjoint(("epochs", "batches"))

    def calls_guard(self, method: str) -> bool:
        """Whether the head or the body calls `guard.<method>` directly."""
        return method in self._guard_methods

    @functools.cached_property
    def _guard_methods(self) -> set[str]:
        return self._guard_methods_in(self.node)

    def _guard_methods_in(self, node: ast.AST) -> set[str]:
        called = [call.func for call in source.calls([node])]
        return {last_name(each) for each in called if self.function.file.is_guards(each, last_name(each))}

    # What it iterates, and what counts its rounds.

    @functools.cached_property
    def parts(self) -> list[_LoopPart]:
        """What a `for` loop iterates, with all wrappers taken apart.

        For `for i, x in enumerate(tqdm(loader))`, these are `enumerate(...)` with `i`, and `loader` with `x`.
        """
        if isinstance(self.node, ast.While):
            return []
        return list(self._parts_of(self.head, self.node.target))

    def _parts_of(self, node: ast.expr, target: ast.expr | None) -> Iterator[_LoopPart]:
        """Take one expression apart. `target` is the part of the loop's target that gets its items."""
        name = last_name(node)
        # If the target is not a tuple, no part of a `zip` or an `enumerate` has a variable of its own.
        variables = getattr(target, "elts", [None] * _MOST_ZIPPED)
        if isinstance(node, ast.Name):
            value = self.function.only_value(name)
            if isinstance(value, ast.Call) and last_name(value) in _WRAPPERS:  # As in `bar = trange(n)`.
                yield from self._parts_of(value, target)
            else:
                yield node, target
        elif not isinstance(node, ast.Call) or not node.args or name in RANGES:
            yield node, target
        elif name == "zip":
            for argument, variable in zip(node.args, variables, strict=False):
                yield from self._parts_of(argument, variable)
        elif name == "enumerate":
            yield node, variables[0]
            yield from self._parts_of(node.args[0], variables[-1])
        elif name in _PROGRESS_BARS:
            yield from self._parts_of(node.args[0], target)
        else:  # We do not know what this call makes of its items, so no variable shows its progress.
            yield node, None
            if name in ("islice", "cycle") or last_name(node.args[0]) in ("enumerate", "zip"):
                yield from self._parts_of(node.args[0], target)

    @functools.cached_property
    def counts(self) -> list[Count]:
        """The counts in its head that we must move to a later start in a resumed script."""
        found = []
        for node, target in self.parts:
            if not isinstance(node, ast.Call) or last_name(node) not in (*RANGES, "enumerate", "islice"):
                continue
            if last_name(node) == "enumerate" and not node.args:
                continue  # This is `guard.batches(loader).enumerate()`, which resumes by itself.
            if any(map(self.follows_progress, ends_of(node))):
                continue  # The script allows for the finished rounds by itself.
            found.append(Count(node, target if self._keeps_its_number(target) else None))
        return found

    def _keeps_its_number(self, target: ast.expr | None) -> bool:
        """Whether the loop variable is one that we can read, and that the body does not overwrite."""
        if target is None or not last_name(target):
            return False
        return ast.unparse(target) not in self._stored_texts

    @functools.cached_property
    def _stored_texts(self) -> set[str]:
        """The text of each variable, attribute and item that the body assigns."""
        nodes = list(_own_nodes(self.node.body))
        # The variables of a comprehension are its own, and hide the function's only inside it.
        in_comprehensions: set[ast.AST] = set()
        for node in nodes:
            if isinstance(node, ast.comprehension):
                in_comprehensions.update(ast.walk(node.target))
        return {
            ast.unparse(node) for node in nodes if source.is_store(node) and node not in in_comprehensions
        }

    @functools.cached_property
    def assigned(self) -> set[str]:
        """The names that the body assigns."""
        return {name for statement in self.node.body for name in source.assigned_names(statement)}

    def follows_progress(self, value: ast.expr) -> bool:
        """Whether the value depends on how far this loop has come. See `Function.follows_progress`."""
        return self.function.follows_progress(value, counted=self.assigned, unknown=self.targets)

    # Whether it can be resumed.

    @property
    def can_skip_rounds(self) -> bool:
        """Whether we can have a resumed script go on in a later round."""
        return self.is_while or self.only_counts

    @functools.cached_property
    def only_counts(self) -> bool:
        """Whether the loop gets nothing but numbers, and we can read each of them from its variable."""
        readable = {count.call for count in self.counts if count.target is not None}
        return bool(self.parts) and all(node in readable for node, _ in self.parts)

    @functools.cached_property
    def finds_its_place(self) -> bool:
        """Whether the script resumes this loop by itself.

        It does so if it skips the finished rounds, as in `range(guard.steps, n)` or with `continue`. It also
        does so if all rounds are alike, and the loop ends by a count of steps that the checkpoint holds.
        """
        if self.follows_progress(self.head):
            return True
        for node in ast.walk(self.node):
            if not isinstance(node, ast.If):
                continue
            if self._skips_done_rounds(node) or self._ends_by_a_count(node):
                return True
        return False

    def _skips_done_rounds(self, branch: ast.If) -> bool:
        """As in `if i < guard.steps: continue`."""
        continues = any(isinstance(statement, ast.Continue) for statement in branch.body)
        return continues and branch in self.node.body and self.follows_progress(branch.test)

    def _ends_by_a_count(self, branch: ast.If) -> bool:
        """As in `if step >= n: break`, in a loop that does not use its loop variables."""
        leaves = any(isinstance(statement, ast.Break | ast.Return) for statement in branch.body)
        if not leaves or self._reads_its_targets():
            return False
        if self.follows_progress(branch.test):
            return True
        additions = [node for node in ast.walk(self.node) if isinstance(node, ast.AugAssign)]
        incremented = {last_name(addition.target) for addition in additions}
        return bool(source.names(branch.test) & self.assigned & incremented)

    def _reads_its_targets(self) -> bool:
        for statement in self.node.body:
            for node in ast.walk(statement):
                is_read = isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)
                if is_read and last_name(node) in self.targets:
                    return True
        return False

    # What ends it.

    @functools.cached_property
    def _deciding_names(self) -> set[str]:
        """The names in the head, and in the tests that lead to a `break`."""
        found = source.names(self.head)
        for node in ast.walk(self.node):
            if isinstance(node, ast.If) and isinstance(node.body[-1], ast.Break):
                found |= source.names(node.test)
        return found

    @property
    def counters(self) -> set[str]:
        """The variables that each round counts up, and that decide when the loop ends."""
        counted = {last_name(each.target) for each in self.node.body if isinstance(each, ast.AugAssign)}
        return counted & self._deciding_names

    @property
    def flags(self) -> set[str]:
        """The variables such as `done` that the loop sets to true or false, and that decide when it ends."""
        found: set[str] = set()
        for node in ast.walk(self.node):
            if isinstance(node, ast.Assign) and _is_a_truth_value(node.value):
                found |= source.assigned_names(node)
        return found & self._deciding_names


def _is_a_truth_value(node: ast.expr) -> bool:
    """Whether the expression is a comparison, `True` or `False`."""
    return isinstance(node, ast.Compare) or type(getattr(node, "value", None)) is bool


def is_range_call(node: ast.AST) -> TypeGuard[ast.Call]:
    """Whether the node calls one of the `RANGES`."""
    return isinstance(node, ast.Call) and last_name(node) in RANGES


def ends_of(call: ast.Call) -> list[ast.expr]:
    """The arguments of a count in which a script may subtract the finished rounds by itself.

    An example is `range(total - guard.steps)`. If we moved such a count too, the rounds would be skipped
    twice.
    """
    if last_name(call) in ("range", "trange"):
        return call.args[:2][-1:]  # The end is the only argument, or else the second.
    if last_name(call) == "count":
        return []
    return [*call.args[1:], *(keyword.value for keyword in call.keywords)]


class Function:
    """The statements of one function, or those at the top level of a file."""

    def __init__(self, body: list[ast.stmt], file: SourceFile, filename: str) -> None:
        self.body = body
        self.file = file
        self.filename = filename
        self.nodes = list(_own_nodes(body))
        """All nodes of its syntax tree, except for those inside nested functions and classes."""
        self.calls = [node for node in self.nodes if isinstance(node, ast.Call)]
        statements = [node for node in self.nodes if isinstance(node, ast.For | ast.While)]
        self.loops = [Loop(node, self) for node in sorted(statements, key=lambda node: node.lineno)]
        self._live_by_line: dict[int, set[str]] = {}

    def loops_at(self, line: int) -> list[Loop]:
        """The loops around this line, outermost first."""
        return [loop for loop in self.loops if loop.has(line)]

    @functools.cached_property
    def assigned(self) -> list[str]:
        """The variables that it assigns. A name is listed once for each assignment."""
        return [node.id for node in self.nodes if isinstance(node, ast.Name) and source.is_store(node)]

    @functools.cached_property
    def counting_calls(self) -> list[ast.Call]:
        """The calls that may count or repeat the items of an iterable."""
        wrappers = ("enumerate", "islice", "zip", "cycle")
        return [call for call in self.calls if call.args and last_name(call) in wrappers]

    @property
    def counts_something(self) -> bool:
        """Whether it has a statement such as `n += 1`."""
        return any(isinstance(node, ast.AugAssign) for node in self.nodes)

    def only_value(self, name: str) -> ast.expr | None:
        """What the function assigns to a variable, if it does so in one place only."""
        values = [value for value in self.file.origins.get(name, ()) if value in self.nodes]
        if len(values) == 1 and self.assigned.count(name) == 1:
            return values[0]
        return None

    def follows_progress(
        self, value: ast.expr, *, counted: Collection[str] = (), unknown: Collection[str] = ()
    ) -> bool:
        """Whether the script works out this value from how far its training has come.

        That is so if `guard.steps` goes into the value. It is also so if the value leaves out as much as one
        of the `counted` variables says, as in `n - step` or `items[step:]`. We do not ask where the values of
        the `unknown` names come from.
        """
        for node in self._ancestry(value, unknown):
            if self.file.is_guards(node, "steps"):
                return True
            left_out = _amount_left_out(node)
            if left_out is None:
                continue
            if any(last_name(each) in counted for each in self._ancestry(left_out, unknown)):
                return True
        return False

    def _ancestry(self, value: ast.expr, unknown: Collection[str]) -> Iterator[ast.AST]:
        """The parts of an expression, and of all that is assigned to its names anywhere in the file."""
        pending: list[ast.AST] = [value]
        seen = set(unknown)
        for node in pending:  # The list grows as we go.
            yield node
            name = last_name(node)
            if name not in seen:
                seen.add(name)
                pending += self.file.origins.get(name, ())
            if not isinstance(node, ast.Attribute):  # `args.epochs` does not depend on all of `args`.
                pending += ast.iter_child_nodes(node)

    def remade_after(self, line: int) -> set[str]:
        """The variables that the outermost loop around this line assigns in each round, before it reads them.

        Only assignments that are still ahead in the current round count.
        """
        around = self.loops_at(line)
        if not around:
            return set()
        loop = around[0]
        assigned: set[str] = set()
        for statement in loop.node.body:
            is_ahead = statement.lineno > line or loop.head_has(line)
            if is_ahead and isinstance(statement, ast.Assign):
                assigned |= source.assigned_names(statement)
        # A nested function or class may read such a variable at any time.
        definitions = [node for node in self.body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
        return assigned - liveness.live_names([*definitions, loop.node], line)

    def live_at(self, line: int) -> set[str]:
        """The variables whose values the function may still read when it goes on from this line."""
        if line not in self._live_by_line:
            self._live_by_line[line] = liveness.live_names(self.body, line)
        return self._live_by_line[line]


def _amount_left_out(node: ast.AST) -> ast.expr | None:
    """The `b` in `a - b`, or in the slice of `a[b:]`."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Sub):
        return node.right
    if isinstance(node, ast.Slice):
        return node.lower
    return None


def function_of(frame: FrameType) -> Function:
    """The function that the frame is running. The same code always gives the same object.

    The result has no statements if there is no source, and for a lambda or a comprehension.
    """
    return _find_function(source.filename_of(frame), frame.f_code.co_name, frame.f_code.co_firstlineno)


@functools.lru_cache(maxsize=1024)
def _find_function(filename: str, name: str, first_line: int) -> Function:
    """Find a function's statements by the name and the first line of its code."""
    file = source.read(filename)
    if name == "<module>":
        return Function(file.tree.body, file, filename)
    for node in file.functions:
        # For Python, the code of a decorated function begins at its first decorator.
        begins_at = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
        if node.name == name and begins_at == first_line:
            return Function(node.body, file, filename)
    return Function([], file, filename)


def _own_nodes(body: list[ast.stmt]) -> Iterator[ast.AST]:
    """Like `ast.walk`, but it does not go into nested functions and classes."""
    pending: list[ast.AST] = list(body)
    for node in pending:  # The list grows as we go.
        yield node
        if not isinstance(node, _DEFINITIONS):
            pending += ast.iter_child_nodes(node)


def is_last_call(block: list[ast.stmt], line: int) -> bool:
    """Whether nothing in the block runs after the call on this line has returned. False if in doubt."""
    if not block:  # There is no source, so we could not wait for the end of the block.
        return True
    on_line = [statement for statement in block if source.spans(statement, line)]
    if on_line != block[-1:]:
        return False
    statement = block[-1]
    if isinstance(statement, ast.Expr):
        return isinstance(statement.value, ast.Call) and len(source.calls([statement])) == 1
    if isinstance(statement, ast.If):
        return any(is_last_call(branch, line) for branch in (statement.body, statement.orelse) if branch)
    if isinstance(statement, ast.Try) and (statement.orelse or statement.finalbody):
        return False
    return isinstance(statement, ast.With | ast.Try) and is_last_call(statement.body, line)
