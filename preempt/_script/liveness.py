"""Tells the variables that a loop carries from round to round from those that each round makes anew.

The batch and the activations are assigned before they are read, so no checkpoint needs them. A variable is
called live if some line may read it without an assignment between the safe point and that line. The walk
follows the statements in their order, and keeps the names that are sure to be assigned by then. It forgets
them wherever a resumed script may come in. If in doubt, it calls a variable live.
"""

from __future__ import annotations

import ast

from preempt._script.source import spans


def live_names(body: list[ast.stmt], line: int) -> set[str]:
    """The live variables of a function that stands at this line."""
    walk = _Walk(line)
    walk.block(body, set())
    return walk.live


class _Walk:
    def __init__(self, line: int) -> None:
        self._line = line
        self.live: set[str] = set()

    def block(self, statements: list[ast.stmt], assigned: set[str]) -> set[str]:
        """Returns the names that are sure to be assigned at the block's end."""
        for statement in statements:
            assigned = self._statement(statement, set(assigned))
            if spans(statement, self._line):
                assigned = set()
        return assigned

    def _statement(self, node: ast.stmt, assigned: set[str]) -> set[str]:
        if isinstance(node, ast.For | ast.While):
            return self._loop(node, assigned)
        if isinstance(node, ast.If):
            self._reads(node.test, assigned)
            return self.block(node.body, assigned) & self.block(node.orelse, assigned)
        if isinstance(node, ast.With):
            for item in node.items:
                assigned |= self._reads(item, assigned)
            return self.block(node.body, assigned)
        if isinstance(node, ast.Try):
            at_least = set() if spans(node, self._line) else assigned
            after = self.block(node.orelse, self.block(node.body, assigned))
            for handler in node.handlers:
                after &= self.block(handler.body, at_least)
            return after | self.block(node.finalbody, at_least)
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            self._reads(node, set())  # It may be called at any time.
            return assigned
        stores = self._reads(node, assigned)
        return assigned | stores if isinstance(node, ast.Assign | ast.AnnAssign) else assigned

    def _loop(self, node: ast.For | ast.While, assigned: set[str]) -> set[str]:
        entered = set() if spans(node, self._line) else assigned
        if isinstance(node, ast.For):
            self._reads(node.iter, assigned)
            targets = self._reads(node.target, entered)
        else:
            targets = self._reads(node.test, entered)
        self.block(node.body, entered | targets)
        self.block(node.orelse, entered)
        return entered

    def _reads(self, node: ast.AST, assigned: set[str]) -> set[str]:
        """Notes what `node` reads, and returns the variables that it assigns."""
        loads, stores, own = set[str](), set[str](), set[str]()
        for each in ast.walk(node):
            if isinstance(each, ast.Name):
                (stores if isinstance(each.ctx, ast.Store) else loads).add(each.id)
            elif isinstance(each, ast.AugAssign) and isinstance(each.target, ast.Name):
                loads.add(each.target.id)
            elif isinstance(each, ast.comprehension):
                own |= {name.id for name in ast.walk(each.target) if isinstance(name, ast.Name)}
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            self.live |= _outer_names(node)
        else:
            self.live |= loads - assigned - (own - _iterated_names(node))
        return stores - own


def _iterated_names(node: ast.AST) -> set[str]:
    """`x` in `[x for x in x]`, which is the function's own variable and not the comprehension's."""
    iterated = (each.iter for each in ast.walk(node) if isinstance(each, ast.comprehension))
    return {name.id for each in iterated for name in ast.walk(each) if isinstance(name, ast.Name)}


def _outer_names(node: ast.AST) -> set[str]:
    """The variables from outside that a function or a class may use."""
    used, own, declared = set[str](), set[str](), set[str]()
    pending = list(ast.iter_child_nodes(node))
    for each in pending:
        if isinstance(each, ast.FunctionDef | ast.Lambda):
            used |= _outer_names(each)
            continue
        if isinstance(each, ast.Name):
            (own if isinstance(each.ctx, ast.Store) else used).add(each.id)
        elif isinstance(each, ast.arg):
            own.add(each.arg)
        elif isinstance(each, ast.Global | ast.Nonlocal):
            declared.update(each.names)
        pending += ast.iter_child_nodes(each)
    return (used if isinstance(node, ast.ClassDef) else used - own) | declared
