"""Lists the statements of a shell script, each with the place where it stands. Nothing is run.

`grammar` makes the syntax tree. We flatten that tree, in the order of the text, and keep only a few
facts about what surrounds each statement. The walk uses a stack, since a long chain of `&&` is a deep tree.
"""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from preempt._tools.doctor import grammar
from preempt._tools.doctor.grammar import BRANCHES, COMMANDS, SEQUENCES

if TYPE_CHECKING:
    from tree_sitter import Node

_STATEMENTS = (*COMMANDS, "variable_assignment", "file_redirect", "function_definition")
_LOOPS = ("for_statement", "c_style_for_statement")
_OBSTACLES = {
    "function_definition": "in a function",
    "while_statement": "in a loop that may start it again",
    "subshell": "in a subshell",
    "command_substitution": "in a command substitution",
    "process_substitution": "in a process substitution",
    "heredoc_redirect": "next to a here-document",
}
_NAME = re.compile(r"[\"']?(\w+)")


@dataclasses.dataclass(frozen=True)
class Place:
    span: tuple[int, int]
    """The offsets of the whole pipeline, with its redirections."""
    obstacle: str = ""
    """Why we cannot follow a training that starts here, as in "in a function"."""
    is_certain: bool = True
    """It is in no branch, loop or function, so it runs exactly once."""
    is_last: bool = True
    """Nothing runs after its pipeline, whose exit code is therefore that of the script."""
    tested_until: int = 0
    """The end of the `if`, `&&` or `||` that tests its exit code. It is 0 if nothing does."""
    is_piped: bool = False
    in_background: bool = False
    is_arithmetic: bool = False
    """Inside `${...}`, the grammar takes `$((1 + 2))` for a command in a subshell."""


@dataclasses.dataclass
class Syntax:
    statements: list[tuple[Node, Place]] = dataclasses.field(default_factory=list)
    comments: list[tuple[int, int]] = dataclasses.field(default_factory=list)
    uncertain_variables: set[str] = dataclasses.field(default_factory=set)
    """Those that a branch, a loop or a function sets. That can change what an earlier line means, too."""
    unreadable_at: int | None = None
    """The offset of the first syntax error. There are then no statements, since the rest may be misread."""


def parse(text: str, *, is_certain: bool = True) -> Syntax:
    root, text = grammar.parse(text)
    if root is None or root.has_error:
        return Syntax(unreadable_at=grammar.first_error(root) if root else 0)
    syntax = Syntax()
    stack = [(root, Place((0, len(text)), is_certain=is_certain))]
    while stack:
        node, place = stack.pop()
        misread = grammar.misread_parts(node, text)
        if misread:
            return Syntax(unreadable_at=misread[0].start_byte)
        if not place.is_certain or node.type == "for_statement":
            syntax.uncertain_variables.update(_variables_set(node, text))
        if node.type in _STATEMENTS and not place.is_arithmetic:
            syntax.statements.append((node, place))
        elif node.type == "comment":
            syntax.comments.append((node.start_byte, node.end_byte))
        if node.child_count:
            stack += reversed(list(_parts(node, place, text)))
    return syntax


def _variables_set(node: Node, text: str) -> list[str]:
    if node.type not in ("variable_assignment", "declaration_command", "for_statement"):
        return []
    setters = node.named_children if node.type == "declaration_command" else node.named_children[:1]
    names = (_NAME.match(text, setter.start_byte) for setter in setters)
    return [name[1] for name in names if name]


def _parts(node: Node, place: Place, text: str) -> Iterator[tuple[Node, Place]]:
    """The children of a node that may hold statements or comments, each with its place."""
    kind, children = node.type, node.named_children
    if kind == "command_substitution":
        place = replace(place, is_arithmetic=text.startswith("$((", node.start_byte))
    if kind in _OBSTACLES:
        place = replace(place, obstacle=_OBSTACLES[kind], is_certain=False, is_last=False)
    elif kind in BRANCHES:
        place = replace(place, is_certain=False)
    elif kind in _LOOPS:
        place = replace(place, is_certain=False, is_last=False)
    elif kind == "negated_command":
        place = replace(place, is_last=False, tested_until=max(place.tested_until, node.end_byte))

    if kind in (*SEQUENCES, *BRANCHES):
        yield from _sequence(node, place)
    elif kind == "list":
        yield from _both_sides(node, place)
    elif kind == "pipeline":
        yield from ((child, replace(place, is_piped=True)) for child in children[:-1])
        yield children[-1], place
    elif kind == "redirected_statement":
        yield from _redirected(node, place, text)
    elif kind in COMMANDS:
        for child in children:
            # An assignment in a command belongs to that command, and is no statement of its own.
            parts = child.named_children if child.type == "variable_assignment" else [child]
            yield from ((part, place) for part in parts if part.child_count)
    else:
        yield from ((child, place) for child in children)


def _sequence(node: Node, place: Place) -> Iterator[tuple[Node, Place]]:
    children = node.children
    then_at = max((child.start_byte for child in children if child.type == "then"), default=0)
    not_run_afterwards = ("comment", "elif_clause", "else_clause", "case_item")
    steps = [child for child in node.named_children if child.type not in not_run_afterwards]
    last_at = steps[-1].start_byte if steps else 0
    for child, following in itertools.zip_longest(children, children[1:]):
        if not child.is_named:
            continue
        is_sent_back = following is not None and following.type == "&"
        is_condition = child.start_byte < then_at
        yield (
            child,
            replace(
                place,
                span=(child.start_byte, child.end_byte),
                is_last=place.is_last and child.start_byte >= last_at,
                tested_until=node.end_byte if is_condition else place.tested_until,
                in_background=place.in_background or is_sent_back,
            ),
        )


def _both_sides(node: Node, place: Place) -> Iterator[tuple[Node, Place]]:
    """The two sides of `&&` or `||`. A failure on the left of `&&` stays the exit code of the whole."""
    left, *_, right = node.named_children
    keeps_code = any(child.type == "&&" for child in node.children)
    yield (
        left,
        replace(
            place,
            span=(left.start_byte, left.end_byte),
            is_last=place.is_last and keeps_code,
            tested_until=max(place.tested_until, node.end_byte),
            is_piped=False,
        ),
    )
    yield right, replace(place, span=(right.start_byte, place.span[1]), is_certain=False)


def _redirected(node: Node, place: Place, text: str) -> Iterator[tuple[Node, Place]]:
    body, *redirections = node.named_children
    if text.startswith("exec", body.start_byte) and body.end_byte - body.start_byte == len("exec"):
        place = replace(place, span=(node.start_byte, len(text)))  # It redirects the rest of the script.
    if any(child.type == "heredoc_redirect" for child in redirections):
        place = replace(place, obstacle=_OBSTACLES["heredoc_redirect"])
    yield body, place
    if body.type == "list":  # The grammar gives `a && b >file` to both commands, but bash gives it to b.
        place = replace(place, span=(body.named_children[-1].start_byte, place.span[1]))
    yield from ((child, place) for child in redirections)
