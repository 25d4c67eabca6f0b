"""Turns the nodes of a command into its words, with the variables whose values are certain filled in.

A value is certain if it comes from the environment, or from plain assignments that run exactly once. Any
other variable stays in the word as `$NAME`, and a command substitution becomes `$(PROGRAM...)`. So we know a
word exactly if it has no dollar sign. The rest of the doctor relies on that.

Bash splits a variable's value into several words at its blanks, unless the variable is quoted. To do the
same, we put `_MARK` on both sides of each stretch of blanks in a value. Quotes remove the marks again, and
the marks that are left at the end split the word.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tree_sitter import Node

ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
NEW_EACH_START = re.compile(r"\$(\((date|mktemp|uuidgen)\b|\{?(RANDOM|SLURM_RESTART_COUNT)|\$|\{now:)")
"""Matches the words that change with each start of the job, such as `$(date)` or Hydra's `${now:}`."""
COMMAND_OUTPUT = re.compile(r"\$\([\w./-]*\.\.\.\)")
"""Matches the text `$(PROGRAM...)`, which stands in a word for the output of a command."""

_ENCLOSED_TYPES = (
    "string", "raw_string", "array", "expansion", "arithmetic_expansion", "command_substitution",
    "process_substitution",
)  # fmt: skip
"""The types of the nodes that are in quotes or brackets."""
# These match what bash replaces outside and inside double quotes: a joined line, an escape, or a variable.
_SPECIAL_UNQUOTED = re.compile(r"\\\n|\\(?P<escaped>.)|\$(?P<name>[A-Za-z_]\w*)")
_SPECIAL_QUOTED = re.compile(r"""\\\n|\\(?P<escaped>[$`"\\])|\$(?P<name>[A-Za-z_]\w*)""")
_MARK = "\0"
"""No script contains this character."""
_MAX_EXPANSION_LENGTH = 80
"""We read only this much of `${...}` or `$(...)`. Deeply nested ones would otherwise take quadratic time."""


@dataclasses.dataclass(frozen=True)
class Word:
    """One word of a command, after expansion, with the offsets at which it is written in the script.

    The two offsets are equal for a word from the middle of a variable's value, which has no place of its own.
    """

    text: str
    start: int
    end: int


@dataclasses.dataclass
class ShellScope:
    """What we know of one shell's variables and functions. The variable PWD holds its working folder."""

    count_text: Callable[[int], None]
    """We tell this function how much text we make, since assignments can double a value on every line."""
    values: dict[str, str]
    exported: set[str]
    uncertain: set[str] = dataclasses.field(default_factory=set)
    """The variables whose entries in `values` may not be what they hold when a command runs."""
    functions: set[str] = dataclasses.field(default_factory=set)

    def value(self, name: str) -> str:
        """Return the variable's value, or `$NAME` if that is not certain."""
        value = self.values.get(name, f"${name}")
        if name in self.uncertain:
            # We keep a value such as runs/$(date), so that the checks see that a folder may change.
            is_a_new_name_each_start = " " not in value and NEW_EACH_START.search(value)
            if not is_a_new_name_each_start:
                value = f"${name}"
        self.count_text(len(value))
        return value

    def for_child_shell(self, env: dict[str, str]) -> ShellScope:
        """Return the scope of a shell that this one starts, with the variables in `env` set for it."""
        self.count_text(len(self.exported))
        inherited = (self.exported - self.uncertain) & self.values.keys()
        values = {name: self.values[name] for name in inherited}
        return ShellScope(self.count_text, values | env, self.exported | set(env))

    def words(self, nodes: Iterable[Node], text: str) -> list[Word]:
        """Expand these nodes of the script `text` to the words that bash would make of them."""
        words = []
        for group in _group_into_words(nodes, text):
            start = group[0].start_byte
            end = group[-1].end_byte
            expanded = self._expand(group, text, start, end, _SPECIAL_UNQUOTED)
            if group[0].type == "variable_assignment":  # Bash does not split the value in an assignment.
                expanded = expanded.replace(_MARK, "")
            first, *others = expanded.split(_MARK)[::2]  # Every second piece is a stretch of blanks.
            # An empty word counts if it is written as "", but not if it comes from an unquoted variable.
            if first or not others:
                words.append(Word(first, start, end))
            words += [Word(part, end, end) for part in others if part]
        return words

    def _expand(self, nodes: list[Node], text: str, start: int, end: int, special: re.Pattern[str]) -> str:
        """Expand the text between two offsets. The `nodes` show where its quotes and brackets are."""
        pieces = []
        position = start
        for node in _enclosed_nodes(nodes):
            pieces.append(special.sub(self._replace_special, text[position : node.start_byte]))
            pieces.append(self._expand_enclosed(node, text))
            position = node.end_byte
        pieces.append(special.sub(self._replace_special, text[position:end]))
        return "".join(pieces)

    def _replace_special(self, match: re.Match[str]) -> str:
        """Return the text for a variable, an escaped character or a joined line."""
        if match["name"]:
            return self._marked_value(match["name"])
        return match["escaped"] or ""  # A backslash before a newline leaves nothing.

    def _marked_value(self, name: str) -> str:
        """Return a variable's value with marks around each stretch of blanks.

        An empty value is only marks.
        """
        return re.sub(r"\s+|^$", rf"{_MARK}\g<0>{_MARK}", self.value(name))

    def _expand_enclosed(self, node: Node, text: str) -> str:
        """Expand one node that is in quotes or brackets."""
        start = node.start_byte
        end = node.end_byte
        if node.type == "raw_string":  # It is in single quotes.
            return text[start + 1 : end - 1]
        if node.type == "string":
            inside = self._expand(node.named_children, text, start + 1, end - 1, _SPECIAL_QUOTED)
            return inside.replace(_MARK, "")
        if node.type == "array":
            return self._expand(node.named_children, text, start, end, _SPECIAL_UNQUOTED)

        # Inside double quotes, the grammar counts the blanks before an expansion as part of its node.
        written = text[start : min(end, start + _MAX_EXPANSION_LENGTH)]
        variable = re.fullmatch(r"(?P<blanks>\s*)\$\{(?P<name>\w+)\}", written)
        if variable:
            return variable["blanks"] + self._marked_value(variable["name"])
        command = re.match(r"(?P<blanks>\s*)(?:[$<>]\(|`)\s*(?:command +)?(?P<program>[\w./-]*)", written)
        if command:
            return f"{command['blanks']}$({command['program']}...)"
        return (
            written  # It is a form such as ${NAME:-default}, which keeps its dollar sign, and so is unknown.
        )


def _group_into_words(nodes: Iterable[Node], text: str) -> list[list[Node]]:
    """Group the nodes that have no blank between them.

    The grammar cuts some words in two, such as `$A/$B-c`.
    """
    groups: list[list[Node]] = []
    for node in nodes:
        if groups and text[groups[-1][-1].end_byte : node.start_byte] in ("", "\\\n"):
            groups[-1].append(node)
        else:
            groups.append([node])
    return groups


def _enclosed_nodes(nodes: list[Node]) -> Iterator[Node]:
    """Yield the outermost nodes in quotes or brackets that are among these nodes or inside them."""
    for node in nodes:
        if node.type in ("concatenation", "command_name", "variable_assignment"):
            yield from _enclosed_nodes(node.children)
        elif node.type in _ENCLOSED_TYPES:
            yield node
