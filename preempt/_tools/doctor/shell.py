"""Lists the statements of a shell script, each with the place where it stands. Nothing is run.

`grammar` makes the syntax tree. We flatten that tree, in the order of the text. Of all that surrounds a
statement we keep only the few facts in `Place`, such as whether it is inside a branch or runs in the
background.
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
_FOR_LOOPS = ("for_statement", "c_style_for_statement")
_NOT_FOLLOWED_INSIDE = {
    "function_definition": "in a function",
    "while_statement": "in a loop that may start it again",
    "subshell": "in a subshell",
    "command_substitution": "in a command substitution",
    "process_substitution": "in a process substitution",
    "heredoc_redirect": "next to a here-document",
}
"""We cannot judge a training inside these nodes. Each text completes the sentence "Training starts ..."."""
_NOT_RUN_AFTERWARDS = ("comment", "elif_clause", "else_clause", "case_item")
"""A child of these types does not run after the child before it, so that one may still be the last."""
_VARIABLE_NAME = re.compile(r"[\"']?(\w+)")


@dataclasses.dataclass(frozen=True)
class Place:
    """What we know of the code around one statement."""

    span: tuple[int, int]
    """The offsets at which the statement's whole pipeline begins and ends, with its redirections."""
    why_not_followed: str = ""
    """Why we cannot judge a training that starts here, such as "in a function". It is empty if we can."""
    is_certain: bool = True
    """Whether the statement is in no branch, loop or function, and so runs exactly once."""
    is_last: bool = True
    """Whether nothing runs after the pipeline, whose exit code is then that of the script."""
    tested_until: int = 0
    """The end of the `if`, `!`, `&&` or `||` that tests the statement's exit code, or else 0."""
    is_piped: bool = False
    """Whether the statement's output goes into a pipe."""
    in_background: bool = False
    is_arithmetic: bool = False
    """Whether this is really arithmetic. Inside `${...}`, the grammar takes `$((1 + 2))` for a command."""

    @property
    def is_in_substitution(self) -> bool:
        """Whether the statement is directly inside `$(...)` or `<(...)`, and so in a shell of its own."""
        return "substitution" in self.why_not_followed


@dataclasses.dataclass
class ParsedScript:
    """The statements and comments of a script, in the order of its text."""

    statements: list[tuple[Node, Place]] = dataclasses.field(default_factory=list)
    comments: list[tuple[int, int]] = dataclasses.field(default_factory=list)
    """The offsets at which each comment begins and ends."""
    uncertain_variables: set[str] = dataclasses.field(default_factory=set)
    """The variables that a branch, a loop or a function sets.

    A loop can change what an earlier line means too.
    """
    error_at: int | None = None
    """The offset of the first syntax error. There are then no statements, since the rest may be misread."""


def parse(text: str, *, is_certain: bool = True) -> ParsedScript:
    """List the statements of a script. `is_certain` is false for a file that is sourced inside a branch."""
    root, text = grammar.parse(text)
    if root is None:
        return ParsedScript(error_at=0)
    if root.has_error:
        return ParsedScript(error_at=grammar.first_error(root))

    script = ParsedScript()
    # Recursion would not do here, since a long chain of `&&` is a very deep tree.
    stack = [(root, Place((0, len(text)), is_certain=is_certain))]
    while stack:
        node, place = stack.pop()
        misread = grammar.misread_parts(node, text)
        if misread:
            return ParsedScript(error_at=misread[0].start_byte)
        if not place.is_certain or node.type == "for_statement":
            script.uncertain_variables.update(_variables_set_by(node, text))
        if node.type in _STATEMENTS and not place.is_arithmetic:
            script.statements.append((node, place))
        elif node.type == "comment":
            script.comments.append((node.start_byte, node.end_byte))
        if node.child_count:
            children = list(_children(node, _place_inside(node, place, text), text))
            stack += reversed(children)
    return script


def _variables_set_by(node: Node, text: str) -> list[str]:
    """Return the names that an assignment, a `for` loop or a command such as `export` sets."""
    if node.type == "declaration_command":
        targets = node.named_children
    elif node.type in ("variable_assignment", "for_statement"):
        targets = node.named_children[:1]
    else:
        return []
    matches = [_VARIABLE_NAME.match(text, target.start_byte) for target in targets]
    return [match[1] for match in matches if match]


def _place_inside(node: Node, place: Place, text: str) -> Place:
    """Return what holds for all the code inside a node that stands at `place`."""
    kind = node.type
    if kind == "command_substitution":
        place = replace(place, is_arithmetic=text.startswith("$((", node.start_byte))
    if kind in _NOT_FOLLOWED_INSIDE:
        return replace(place, why_not_followed=_NOT_FOLLOWED_INSIDE[kind], is_certain=False, is_last=False)
    if kind in BRANCHES:
        return replace(place, is_certain=False)
    if kind in _FOR_LOOPS:
        return replace(place, is_certain=False, is_last=False)
    if kind == "negated_command":
        return replace(place, is_last=False, tested_until=max(place.tested_until, node.end_byte))
    return place


def _children(node: Node, place: Place, text: str) -> Iterator[tuple[Node, Place]]:
    """Yield the children of a node that may hold statements or comments, each with its own place."""
    kind = node.type
    if kind in SEQUENCES or kind in BRANCHES:
        yield from _children_of_sequence(node, place)
    elif kind == "list":
        yield from _children_of_and_or(node, place)
    elif kind == "pipeline":
        *piped, last = node.named_children
        for child in piped:
            yield child, replace(place, is_piped=True)
        yield last, place
    elif kind == "redirected_statement":
        yield from _children_of_redirected(node, place, text)
    elif kind in COMMANDS:
        yield from _children_of_command(node, place)
    else:
        for child in node.named_children:
            yield child, place


def _children_of_command(node: Node, place: Place) -> Iterator[tuple[Node, Place]]:
    """Yield the words of a command that may have other commands inside, as `$(...)` does."""
    for child in node.named_children:
        # An assignment in a command belongs to that command, and is no statement of its own.
        parts = [child]
        if child.type == "variable_assignment":
            parts = child.named_children
        for part in parts:
            if part.child_count:
                yield part, place


def _children_of_sequence(node: Node, place: Place) -> Iterator[tuple[Node, Place]]:
    """Yield the statements of a block or a branch, which run one after the other."""
    children = node.children
    then_at = max((child.start_byte for child in children if child.type == "then"), default=0)
    steps = [child for child in node.named_children if child.type not in _NOT_RUN_AFTERWARDS]
    last_step_at = steps[-1].start_byte if steps else 0
    for child, following in itertools.zip_longest(children, children[1:]):
        if not child.is_named:  # It is a keyword or punctuation.
            continue
        has_ampersand = following is not None and following.type == "&"
        is_condition_of_if = child.start_byte < then_at
        child_place = replace(
            place,
            span=(child.start_byte, child.end_byte),
            is_last=place.is_last and child.start_byte >= last_step_at,
            tested_until=node.end_byte if is_condition_of_if else place.tested_until,
            in_background=place.in_background or has_ampersand,
        )
        yield child, child_place


def _children_of_and_or(node: Node, place: Place) -> Iterator[tuple[Node, Place]]:
    """Yield the two sides of `&&` or `||`."""
    left, *_, right = node.named_children
    # If the left side of `&&` fails, nothing else runs, and its exit code is that of the whole.
    is_and = any(child.type == "&&" for child in node.children)
    left_place = replace(
        place,
        span=(left.start_byte, left.end_byte),
        is_last=place.is_last and is_and,
        tested_until=max(place.tested_until, node.end_byte),
        is_piped=False,
    )
    yield left, left_place
    yield right, replace(place, span=(right.start_byte, place.span[1]), is_certain=False)


def _children_of_redirected(node: Node, place: Place, text: str) -> Iterator[tuple[Node, Place]]:
    """Yield a statement and then its redirections.

    The span of a redirection is the code whose output it takes.
    """
    body, *redirections = node.named_children
    is_bare_exec = text.startswith("exec", body.start_byte) and body.end_byte - body.start_byte == len("exec")
    if is_bare_exec:  # `exec >file` redirects the rest of the script.
        place = replace(place, span=(node.start_byte, len(text)))
    if any(child.type == "heredoc_redirect" for child in redirections):
        place = replace(place, why_not_followed=_NOT_FOLLOWED_INSIDE["heredoc_redirect"])
    yield body, place
    if body.type == "list":  # The grammar gives `a && b >file` to both commands, but bash gives it to b.
        place = replace(place, span=(body.named_children[-1].start_byte, place.span[1]))
    for redirection in redirections:
        yield redirection, place
