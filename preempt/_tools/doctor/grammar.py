"""Parses a script with tree-sitter-bash, and finds the places where that grammar and bash disagree.

The grammar takes some scripts that bash refuses. It sometimes reads two lines as one command, and overlooks a
command substitution. Any of these could hide a command from the doctor, so they count as syntax errors.
"""

from __future__ import annotations

import itertools
import re
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tree_sitter import Node

COMMANDS = ("command", "declaration_command", "unset_command")
SEQUENCES = ("program", "compound_statement", "do_group", "subshell", "command_substitution")
BRANCHES = ("if_statement", "elif_clause", "else_clause", "case_statement", "case_item")
_BLANKS = re.compile(r"(?:[ \t]|\\\n)*")
_SUBSTITUTION = re.compile(r"(?<!\\)(`|\$\()")
_HARMLESS_SUBSTITUTION = re.compile(r"(`|\$\()(date|hostname|pwd|whoami)\b[^`$;|&()\n]*[`)]")
_LINE_END = re.compile(r"\n|[ \t]+[\n#]")
_EMPTY_BODY = re.compile(r"(?:then|else|do|\{)\s*(?:#.*\n\s*)*(?:fi|else|elif|done|\})(?![^\s;])")


def parse(text: str) -> tuple[Node | None, str]:
    """The root of the tree, and the text that it stands for, which has the same offsets as the given one."""
    root = _tree(text)
    if root and text.count("|") >= 2:
        text = _with_lines_kept_apart(root, text)
        root = _tree(text)
    return root, text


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


def first_error(node: Node) -> int:
    while True:
        broken = [child for child in node.children if child.has_error and not child.is_missing]
        if not broken:
            return node.start_byte
        node = broken[0]


def misread_parts(node: Node, text: str) -> list[Node]:
    """The parts of a node that bash would refuse, or read in another way than the grammar does."""
    children = node.children
    if node.type in (*COMMANDS, "file_redirect", "redirected_statement"):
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
    if node.type in (*SEQUENCES, *BRANCHES):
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
