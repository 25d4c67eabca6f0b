"""Lists the statements of a shell script, each with the place where it stands. Nothing is run.

tree-sitter-bash makes the syntax tree. We flatten that tree, in the order of the text, and keep only a few
facts about what surrounds each statement. The walk uses a stack, since a long chain of `&&` is a deep tree.

The grammar is not exactly that of bash. It takes some wrong scripts, and sometimes reads two lines as one
command. So we also look for the signs of that, and report them like syntax errors.
"""

from __future__ import annotations

import dataclasses
import itertools
import re
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tree_sitter import Node

_COMMANDS = ("command", "declaration_command", "unset_command")
_STATEMENTS = (*_COMMANDS, "variable_assignment", "file_redirect", "function_definition")
_SEQUENCES = ("program", "compound_statement", "do_group", "subshell", "command_substitution")
_BRANCHES = ("if_statement", "elif_clause", "else_clause", "case_statement", "case_item")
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
_BLANKS = re.compile(r"(?:[ \t]|\\\n)*")
_SUBSTITUTION = re.compile(r"(?<!\\)(`|\$\()")
_HARMLESS_SUBSTITUTION = re.compile(r"(`|\$\()(date|hostname|pwd|whoami)\b[^`$;|&()\n]*[`)]")
_LINE_END = re.compile(r"\n|[ \t]+[\n#]")
_EMPTY_BODY = re.compile(r"(?:then|else|do|\{)\s*(?:#.*\n\s*)*(?:fi|else|elif|done|\})(?![^\s;])")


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
    root = _tree(text)
    if root and text.count("|") >= 2:
        text = _with_lines_kept_apart(root, text)
        root = _tree(text)
    if root is None or root.has_error:
        return Syntax(unreadable_at=_first_error(root) if root else 0)
    syntax = Syntax()
    stack = [(root, Place((0, len(text)), is_certain=is_certain))]
    while stack:
        node, place = stack.pop()
        misread = _misread_parts(node, text)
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


def _tree(text: str) -> Node | None:
    """The root of the tree. None if the parser has taken too long."""
    import tree_sitter
    import tree_sitter_bash

    # With one byte for each character, the tree's offsets are also offsets in the text.
    data = text.encode("ascii", "replace")
    # Some broken scripts take the parser quadratic time. A sound one needs a tenth of this allowance.
    deadline = time.thread_time() + 1 + len(data) * 1e-5

    def read(offset: int, _point: object) -> bytes:
        return data[offset : offset + 1024] if time.thread_time() < deadline else b""

    tree = tree_sitter.Parser(tree_sitter.Language(tree_sitter_bash.language())).parse(read)
    return tree.root_node if time.thread_time() < deadline else None


def _with_lines_kept_apart(root: Node, text: str) -> str:
    """The text with a semicolon in place of a blank, wherever the grammar has joined two lines.

    It does that to the line after a pipeline of three commands, unless a semicolon ends the pipeline.
    """
    characters, stack = list(text), [root]
    while stack:
        node = stack.pop()
        children = [child for child in node.children if child.type != "comment"]
        stack += children
        for left, right in itertools.pairwise(children if node.type == "command" else []):
            if _LINE_END.match(text, left.end_byte, right.start_byte):
                characters[left.end_byte] = ";"
                break
    return "".join(characters)


def _first_error(node: Node) -> int:
    while True:
        broken = [child for child in node.children if child.has_error and not child.is_missing]
        if not broken:
            return node.start_byte
        node = broken[0]


def _variables_set(node: Node, text: str) -> list[str]:
    if node.type not in ("variable_assignment", "declaration_command", "for_statement"):
        return []
    setters = node.named_children if node.type == "declaration_command" else node.named_children[:1]
    names = (_NAME.match(text, setter.start_byte) for setter in setters)
    return [name[1] for name in names if name]


def _misread_parts(node: Node, text: str) -> list[Node]:
    """The parts of a node that bash would refuse, or read in another way than the grammar does."""
    children = node.children
    if node.type in (*_COMMANDS, "file_redirect", "redirected_statement"):
        return [
            left
            for left, right in itertools.pairwise(children)
            if text.startswith("\n", right.start_byte)
            or not _BLANKS.fullmatch(text, left.end_byte, right.start_byte)
        ]
    if node.type == "regex" and _SUBSTITUTION.search(text, node.start_byte, node.end_byte):
        return [node]
    if node.type == "heredoc_redirect":
        parts = {child.type: child for child in children}
        is_literal = text[parts["heredoc_start"].start_byte] in "'\"\\"
        if not is_literal and "heredoc_body" in parts and _hides_a_command(parts["heredoc_body"], text):
            return [node]
    if node.type in (*_SEQUENCES, *_BRANCHES):
        stray_ends = [child for child in children if child.type == ";;" and node.type != "case_item"]
        return stray_ends + [child for child in children if _EMPTY_BODY.match(text, child.start_byte)]
    return []


def _hides_a_command(body: Node, text: str) -> bool:
    """Whether a here-document has a command substitution that the grammar has taken for plain text."""
    seen = [child for child in body.children if child.type != "heredoc_content"]
    starts = [body.start_byte, *(child.end_byte for child in seen)]
    ends = [*(child.start_byte for child in seen), body.end_byte]
    plain = "".join(text[start:end] for start, end in zip(starts, ends, strict=True))
    return bool(_SUBSTITUTION.search(_HARMLESS_SUBSTITUTION.sub("", plain)))


def _parts(node: Node, place: Place, text: str) -> Iterator[tuple[Node, Place]]:
    """The children of a node that may hold statements or comments, each with its place."""
    kind, children = node.type, node.named_children
    if kind == "command_substitution":
        place = replace(place, is_arithmetic=text.startswith("$((", node.start_byte))
    if kind in _OBSTACLES:
        place = replace(place, obstacle=_OBSTACLES[kind], is_certain=False, is_last=False)
    elif kind in _BRANCHES:
        place = replace(place, is_certain=False)
    elif kind in _LOOPS:
        place = replace(place, is_certain=False, is_last=False)
    elif kind == "negated_command":
        place = replace(place, is_last=False, tested_until=max(place.tested_until, node.end_byte))

    if kind in (*_SEQUENCES, *_BRANCHES):
        yield from _sequence(node, place)
    elif kind == "list":
        yield from _both_sides(node, place)
    elif kind == "pipeline":
        yield from ((child, replace(place, is_piped=True)) for child in children[:-1])
        yield children[-1], place
    elif kind == "redirected_statement":
        yield from _redirected(node, place, text)
    elif kind in _COMMANDS:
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
