"""Turns the nodes of a command into its words, with the variables whose values are certain filled in.

A value is certain if it comes from the environment, or from plain assignments that run exactly once. Any
other variable stays in the word as `$NAME`, and a command substitution as `$(PROGRAM...)`. So a word is
known exactly if it has no dollar sign.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tree_sitter import Node

ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
NEW_EACH_TIME = re.compile(r"\$(\((date|mktemp|uuidgen)\b|\{?(RANDOM|SLURM_RESTART_COUNT)|\$|\{now:)")
"""Matches the words that have another value in each start of the job."""
SUBSTITUTED = re.compile(r"\$\([\w./-]*\.\.\.\)")
"""Matches what stands in a word for the output of a command."""
_ENCLOSED = (
    "string", "raw_string", "array", "expansion", "arithmetic_expansion", "command_substitution",
    "process_substitution",
)  # fmt: skip
_UNQUOTED = re.compile(r"\\\n|\\(?P<escaped>.)|\$(?P<name>[A-Za-z_]\w*)")
_QUOTED = re.compile(r"""\\\n|\\(?P<escaped>[$`"\\])|\$(?P<name>[A-Za-z_]\w*)""")
_BREAK = "\0"
"""A mark that no script contains."""


@dataclasses.dataclass(frozen=True)
class Word:
    text: str
    start: int
    end: int
    """Offsets in the script. They are equal for a word from the middle of a variable's value."""


@dataclasses.dataclass
class ShellScope:
    """What we know of one shell's variables. Its working folder is PWD."""

    count: Callable[[int], None]
    """Is told how much text we make, since assignments can double a value on every line."""
    values: dict[str, str]
    exported: set[str]
    uncertain: set[str] = dataclasses.field(default_factory=set)
    functions: set[str] = dataclasses.field(default_factory=set)

    def value(self, name: str) -> str:
        value = self.values.get(name, f"${name}")
        # Of an uncertain value we keep only the fact that it may be a new name in each start.
        is_a_new_name = " " not in value and NEW_EACH_TIME.search(value)
        if name in self.uncertain and not is_a_new_name:
            value = f"${name}"
        self.count(len(value))
        return value

    def of_child(self, env: dict[str, str]) -> ShellScope:
        """The scope of a shell that this one starts, with `env` set for it."""
        self.count(len(self.exported))
        known = (self.exported - self.uncertain) & self.values.keys()
        return ShellScope(
            self.count, {name: self.values[name] for name in known} | env, self.exported | set(env)
        )

    def words(self, nodes: Iterable[Node], text: str) -> list[Word]:
        groups: list[list[Node]] = []
        for node in nodes:
            # The grammar cuts some words in two, such as `$A/$B-c`.
            if not groups or text[groups[-1][-1].end_byte : node.start_byte] not in ("", "\\\n"):
                groups.append([])
            groups[-1].append(node)
        words = []
        for group in groups:
            start, end = group[0].start_byte, group[-1].end_byte
            expanded = self._expand(group, text, (start, end), _UNQUOTED)
            if group[0].type == "variable_assignment":
                expanded = expanded.replace(_BREAK, "")
            first, *others = expanded.split(_BREAK)[::2]
            if first or not others:
                words.append(Word(first, start, end))
            words += [Word(part, end, end) for part in others if part]
        return words

    def _expand(self, nodes: list[Node], text: str, span: tuple[int, int], special: re.Pattern[str]) -> str:
        """The text in `span`. `nodes` show where its quotes and brackets end."""
        pieces, (at, end) = [], span
        for node in _enclosed(nodes):
            pieces += [
                special.sub(self._replace, text[at : node.start_byte]),
                self._enclosed_text(node, text),
            ]
            at = node.end_byte
        return "".join([*pieces, special.sub(self._replace, text[at:end])])

    def _replace(self, found: re.Match[str]) -> str:
        return self._split(found["name"]) if found["name"] else found["escaped"] or ""

    def _split(self, name: str) -> str:
        """A value, with marks around each stretch of blanks, at which it is split unless it is quoted."""
        return re.sub(r"\s+|^$", rf"{_BREAK}\g<0>{_BREAK}", self.value(name))

    def _enclosed_text(self, node: Node, text: str) -> str:
        start, end = node.start_byte, node.end_byte
        if node.type == "raw_string":
            return text[start + 1 : end - 1]
        if node.type == "string":
            return self._expand(node.named_children, text, (start + 1, end - 1), _QUOTED).replace(_BREAK, "")
        if node.type == "array":
            return self._expand(node.named_children, text, (start, end), _UNQUOTED)
        written = text[start : min(end, start + 80)]
        variable = re.fullmatch(r"(\s*)\$\{(\w+)\}", written)
        if variable:
            return variable[1] + self._split(variable[2])
        program = re.match(r"(\s*)(?:[$<>]\(|`)\s*(?:command +)?([\w./-]*)", written)
        return f"{program[1]}$({program[2]}...)" if program else written


def _enclosed(nodes: list[Node]) -> Iterator[Node]:
    for node in nodes:
        if node.type in ("concatenation", "command_name", "variable_assignment"):
            yield from _enclosed(node.children)
        elif node.type in _ENCLOSED:
            yield node
