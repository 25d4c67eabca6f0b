"""Tells the variables that a loop carries from round to round from those that each round makes anew.

The batch and the activations are assigned before they are read, so no checkpoint needs them. As in a
compiler, a variable is called *live* if some line may read it with no assignment between the safe point and
that line.

The analysis walks through the statements in their order, and keeps the set of names that are sure to be
assigned by then. It empties that set wherever a resumed script may come in. A name that is read while it is
not in the set is live. If in doubt, the analysis calls a variable live, which only makes a checkpoint larger.
"""

from __future__ import annotations

import ast

from preempt._script.introspection.source import spans


def live_names(body: list[ast.stmt], line: int) -> set[str]:
    """The live variables of a function with this body, if its safe point is on this line."""
    walk = _Walk(line)
    walk.block(body, set())
    return walk.live


class _Walk:
    """One walk through a function.

    Each method gets the names that are sure to be `assigned` before its piece of code.
    """

    def __init__(self, line: int) -> None:
        self._line = line
        self.live: set[str] = set()

    def block(self, statements: list[ast.stmt], assigned: set[str]) -> set[str]:
        """Returns the names that are sure to be assigned at the end of the block."""
        for statement in statements:
            assigned = self._statement(statement, set(assigned))
            if spans(statement, self._line):  # A resumed script may come in here.
                assigned = set()
        return assigned

    def _statement(self, node: ast.stmt, assigned: set[str]) -> set[str]:
        """Returns the names that are sure to be assigned after the statement."""
        if isinstance(node, ast.For | ast.While):
            return self._loop(node, assigned)
        if isinstance(node, ast.Try):
            return self._try(node, assigned)
        if isinstance(node, ast.If):
            self._note_reads(node.test, assigned)
            return self.block(node.body, assigned) & self.block(node.orelse, assigned)
        if isinstance(node, ast.With):
            for item in node.items:
                assigned |= self._note_reads(item, assigned)
            return self.block(node.body, assigned)
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            self.live |= _outer_names(node)  # It may be called at any time.
            return assigned
        stores = self._note_reads(node, assigned)
        if isinstance(node, ast.Assign | ast.AnnAssign):
            return assigned | stores
        return assigned

    def _loop(self, node: ast.For | ast.While, assigned: set[str]) -> set[str]:
        # If the safe point is inside the loop, a later round may follow a resume.
        at_top = set() if spans(node, self._line) else assigned
        if isinstance(node, ast.For):
            self._note_reads(node.iter, assigned)
            targets = self._note_reads(node.target, at_top)
        else:
            targets = self._note_reads(node.test, at_top)
        self.block(node.body, at_top | targets)
        self.block(node.orelse, at_top)
        return at_top  # The body may not run at all.

    def _try(self, node: ast.Try, assigned: set[str]) -> set[str]:
        # An exception may come from any line of the body, so the handlers cannot rely on its assignments.
        at_least = set() if spans(node, self._line) else assigned
        after = self.block(node.orelse, self.block(node.body, assigned))
        for handler in node.handlers:
            after &= self.block(handler.body, at_least)
        return after | self.block(node.finalbody, at_least)

    def _note_reads(self, node: ast.AST, assigned: set[str]) -> set[str]:
        """Note the live variables that `node` reads, and return the variables that it assigns."""
        loads: set[str] = set()
        stores: set[str] = set()
        of_comprehensions: set[str] = set()
        iterated: set[str] = set()
        for each in ast.walk(node):
            if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store):
                stores.add(each.id)
            elif isinstance(each, ast.Name):
                loads.add(each.id)
            elif isinstance(each, ast.AugAssign) and isinstance(each.target, ast.Name):
                loads.add(each.target.id)
            elif isinstance(each, ast.comprehension):
                of_comprehensions |= _variables_in(each.target)
                iterated |= _variables_in(each.iter)
        # In `[x for x in x]`, the last `x` is the function's variable, and not the comprehension's.
        self.live |= loads - assigned - (of_comprehensions - iterated)
        return stores - of_comprehensions


def _variables_in(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def _outer_names(node: ast.AST) -> set[str]:
    """The variables from outside that a function or a class may use."""
    used: set[str] = set()
    own: set[str] = set()
    declared: set[str] = set()
    pending = list(ast.iter_child_nodes(node))
    for each in pending:  # The list grows as we go.
        if isinstance(each, ast.FunctionDef | ast.Lambda):
            used |= _outer_names(each)
            continue
        if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store):
            own.add(each.id)
        elif isinstance(each, ast.Name):
            used.add(each.id)
        elif isinstance(each, ast.arg):
            own.add(each.arg)
        elif isinstance(each, ast.Global | ast.Nonlocal):
            declared.update(each.names)
        pending += ast.iter_child_nodes(each)
    if isinstance(node, ast.ClassDef):  # The attributes of a class hide nothing from its methods.
        return used | declared
    return (used - own) | declared
