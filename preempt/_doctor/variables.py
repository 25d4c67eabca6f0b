"""Turns the nodes of a command into its words, with the variables whose values are certain filled in.

A value is certain if it comes from the environment, or from plain assignments that run exactly once. Any
other variable stays in the word as `$NAME`, and a command substitution as `$(PROGRAM)`. So a word is known
exactly if it has no dollar sign.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tree_sitter import Node

ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
NEW_EACH_TIME = re.compile(r"\$(\((date|mktemp|uuidgen)\)|\{?(RANDOM|SLURM_RESTART_COUNT)|\$|\{now:)")
"""Matches the words that have another value in each start of the job."""
_BREAK = "\0"
"""Stands where an expansion splits a word. No script contains it."""


@dataclasses.dataclass(frozen=True)
class Word:
    text: str
    start: int
    end: int
    """Offsets in the script. They are equal for a word from the middle of a variable's value."""


@dataclasses.dataclass
class Scope:
    """What we know of one shell's variables. Its working folder is PWD."""

    count: Callable[[int], None]
    """Is told how much text we make, since assignments can double a value on every line."""
    values: dict[str, str]
    exported: set[str]
    uncertain: set[str] = dataclasses.field(default_factory=set)
    functions: set[str] = dataclasses.field(default_factory=set)

    def value(self, name: str) -> str:
        value = self.values[name] if name in self.values and name not in self.uncertain else f"${name}"
        self.count(len(value))
        return value

    def of_child(self, env: dict[str, str]) -> Scope:
        """The scope of a shell that this one starts, with `env` set for it."""
        self.count(len(self.exported))
        known = (self.exported - self.uncertain) & self.values.keys()
        return Scope(self.count, {name: self.values[name] for name in known} | env, self.exported | set(env))

    def words(self, nodes: Iterable[Node], text: str) -> list[Word]:
        words = []
        for node in nodes:
            first, *others = self._expand(node, text).split(_BREAK)
            words += [Word(first, node.start_byte, node.end_byte)] if first or not others else []
            words += [Word(part, node.end_byte, node.end_byte) for part in others if part]
        return words

    def _expand(self, node: Node, text: str) -> str:
        kind, start, end = node.type, node.start_byte, node.end_byte
        if kind.endswith(("expansion", "substitution")):
            return self._expansion(text[start : min(end, start + 80)])
        if kind == "raw_string":
            return text[start + 1 : end - 1]
        if kind == "string":
            pieces, at = [], start + 1
            for child in node.named_children:
                if child.type != "string_content":
                    pieces += [_unquote(text[at : child.start_byte]), self._expand(child, text)]
                    at = child.end_byte
            return "".join([*pieces, _unquote(text[at : end - 1])]).replace(_BREAK, " ")
        if kind in ("concatenation", "command_name", "variable_assignment"):
            expanded = "".join(self._expand(child, text) for child in node.children)
            return expanded.replace(_BREAK, " ") if kind == "variable_assignment" else expanded
        return re.sub(r"\\\n|\\(.)", r"\1", text[start:end])

    def _expansion(self, written: str) -> str:
        variable = re.fullmatch(r"(\s*)\$(?:(\w+)|\{(\w+)\})", written)
        if variable:
            return variable[1] + re.sub(r"\s+|^$", _BREAK, self.value(variable[2] or variable[3]))
        program = re.match(r"(\s*)(?:[$<>]\(|`)\s*([\w./-]*)", written)
        return f"{program[1]}$({program[2]})" if program else written


def _unquote(text: str) -> str:
    return re.sub(r'\\\n|\\([$`"\\])', r"\1", text)
