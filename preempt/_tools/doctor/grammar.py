"""Parses a script with tree-sitter-bash, and finds the places where that grammar and bash disagree.

The grammar takes some scripts that bash refuses. It sometimes reads two lines as one command, and it
sometimes overlooks a command substitution. Any of these could hide a command from the doctor, so we count
them as syntax errors.
"""

from __future__ import annotations

import itertools
import re
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tree_sitter import Node

# These are groups of the grammar's node types.
COMMANDS = ("command", "declaration_command", "unset_command")
SEQUENCES = ("program", "compound_statement", "do_group", "subshell", "command_substitution")
BRANCHES = ("if_statement", "elif_clause", "else_clause", "case_statement", "case_item")

_BLANKS = re.compile(r"(?:[ \t]|\\\n)*")
"""Matches what may stand between two words of one command."""
_SUBSTITUTION = re.compile(r"(?<!\\)(`|\$\()")
_HARMLESS_SUBSTITUTION = re.compile(r"(`|\$\()(date|hostname|pwd|whoami)\b[^`$;|&()\n]*[`)]")
_LINE_END = re.compile(r"\n|[ \t]+[\n#]")
_EMPTY_BODY = re.compile(r"(?:then|else|do|\{)\s*(?:#.*\n\s*)*(?:fi|else|elif|done|\})(?![^\s;])")
"""Matches a branch or a loop with no command in it, as in `then fi`. Bash refuses that."""
_CHUNK_BYTES = 1024


def parse(text: str) -> tuple[Node | None, str]:
    """Return the root of the syntax tree, and the text that the tree stands for.

    That text may have a few added semicolons, but it has the same offsets as the given one. The root is None
    if the parser has taken too long.
    """
    root = _parse_with_deadline(text)
    may_have_long_pipeline = text.count("|") >= 2
    if root and may_have_long_pipeline:
        text = _with_lines_kept_apart(root, text)
        root = _parse_with_deadline(text)
    return root, text


def _parse_with_deadline(text: str) -> Node | None:
    """Return the root of the syntax tree, or None if the parser has used too much CPU time."""
    # The parser is imported only here, so that code which needs just our other modules does not load it.
    import tree_sitter
    import tree_sitter_bash

    # The tree counts bytes. With one byte for each character, its offsets are also offsets in the text.
    data = text.encode("ascii", "replace")
    # Some broken scripts take the parser quadratic time. A valid one needs a tenth of this allowance.
    deadline = time.thread_time() + 1 + len(data) * 1e-5

    def read(offset: int, _point: object) -> bytes:
        if time.thread_time() >= deadline:
            return b""  # The parser takes this for the end of the text, and stops.
        return data[offset : offset + _CHUNK_BYTES]

    tree = tree_sitter.Parser(tree_sitter.Language(tree_sitter_bash.language())).parse(read)
    if time.thread_time() >= deadline:
        return None
    return tree.root_node


def _with_lines_kept_apart(root: Node, text: str) -> str:
    """Return the text with a semicolon in place of a blank, wherever the grammar has joined two lines.

    The grammar does that to the line after a pipeline of three commands, unless a semicolon ends the
    pipeline.
    """
    characters = list(text)
    stack = [root]
    while stack:
        node = stack.pop()
        children = [child for child in node.children if child.type != "comment"]
        stack += children
        if node.type != "command":
            continue
        for left, right in itertools.pairwise(children):
            if _LINE_END.match(text, left.end_byte, right.start_byte):
                characters[left.end_byte] = ";"
                break
    return "".join(characters)


def first_error(node: Node) -> int:
    """Return the offset of the first syntax error below a node that has one."""
    while True:
        broken = [child for child in node.children if child.has_error and not child.is_missing]
        if not broken:
            return node.start_byte
        node = broken[0]


def misread_parts(node: Node, text: str) -> list[Node]:
    """Return the parts of a node that bash would refuse, or would read differently from the grammar."""
    kind = node.type
    if kind in COMMANDS or kind in ("file_redirect", "redirected_statement"):
        return _words_at_line_ends(node, text)
    if kind == "regex" and _SUBSTITUTION.search(text, node.start_byte, node.end_byte):
        return [node]  # The grammar does not look for commands inside a pattern.
    if kind == "heredoc_redirect" and _hides_a_command(node, text):
        return [node]
    if kind in SEQUENCES or kind in BRANCHES:
        misread = []
        if kind != "case_item":  # Only an item of `case` may end with two semicolons.
            misread += [child for child in node.children if child.type == ";;"]
        misread += [child for child in node.children if _EMPTY_BODY.match(text, child.start_byte)]
        return misread
    return []


def _words_at_line_ends(command: Node, text: str) -> list[Node]:
    """Return the words after which bash would end this command, although the grammar goes on."""
    words = []
    for left, right in itertools.pairwise(command.children):
        only_blanks_between = _BLANKS.fullmatch(text, left.end_byte, right.start_byte)
        if not only_blanks_between or text.startswith("\n", right.start_byte):
            words.append(left)
    return words


def _hides_a_command(heredoc: Node, text: str) -> bool:
    """Return whether a here-document has a command substitution that the grammar has taken for plain text."""
    parts = {child.type: child for child in heredoc.children}
    is_literal = text[parts["heredoc_start"].start_byte] in "'\"\\"  # After <<'END', bash expands nothing.
    if is_literal or "heredoc_body" not in parts:
        return False
    body = parts["heredoc_body"]
    parsed = [child for child in body.children if child.type != "heredoc_content"]
    # The plain text is what lies between the parts that the grammar has parsed.
    starts = [body.start_byte, *(child.end_byte for child in parsed)]
    ends = [*(child.start_byte for child in parsed), body.end_byte]
    plain = "".join(text[start:end] for start, end in zip(starts, ends, strict=True))
    return bool(_SUBSTITUTION.search(_HARMLESS_SUBSTITUTION.sub("", plain)))
