"""Builds a tree from a script's statements: lists, pipelines, branches, loops and functions.

The parser refuses nothing. A script with a stray or missing keyword gives the nearest tree.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Literal

from preempt._doctor.shell import Command, Program, Statement, Word

_SEPARATORS = ("", "\n", ";")
_ENDS = ("then", "elif", "else", "fi", "do", "done", "}", ")", ";;", "esac")
_MAX_DEPTH = 40


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """The children of each kind:

    list, pipe     the commands in order
    and, or        one command, which runs if the one before it in the list succeeded, or failed
    if             condition, then, else
    while, until   condition, body
    case           an `arm` for each; its `words` are the patterns, and the case's own are its subject
    others         the body; a function's `words` are its name
    """

    kind: Literal[
        "simple", "list", "pipe", "and", "or", "not", "background", "subshell",
        "if", "while", "until", "for", "case", "arm", "function",
    ]  # fmt: skip
    children: tuple[Node, ...] = ()
    words: tuple[Word, ...] = ()
    statement: Statement | None = None

    @property
    def command(self) -> Command | None:
        return self.statement.command if self.statement else None

    def walk(self) -> Iterator[Node]:
        yield self
        for child in self.children:
            yield from child.walk()

    def path_to(self, command: Command) -> list[Node]:
        """The nodes from this one down to `command`, or none."""
        if self.command is command:
            return [self]
        return next(([self, *path] for child in self.children if (path := child.path_to(command))), [])


def tree(program: Program) -> Node:
    parser = _TreeParser(program.tokens[::-1])
    parts: list[Node] = []
    while parser.rest:
        parts += parser.sequence(0).children
        del parser.rest[-1:]  # A keyword that closes nothing.
    return Node("list", tuple(parts))


@dataclasses.dataclass
class _TreeParser:
    rest: list[Statement | str]
    """The tokens yet to read, with the next one last."""

    def _take(self, *tokens: str) -> str | None:
        """Remove the next token and return it, if it is one of these."""
        token = self.rest[-1] if self.rest else None
        if isinstance(token, str) and token in tokens:
            del self.rest[-1]
            return token
        return None

    def _skip_separators(self) -> None:
        while self._take(*_SEPARATORS) is not None:
            pass

    def sequence(self, depth: int) -> Node:
        parts: list[Node] = []
        while True:
            self._skip_separators()
            if not self.rest or self.rest[-1] in _ENDS:
                return Node("list", tuple(parts))
            chain = [self._pipeline(depth)]
            while operator := self._take("&&", "||"):
                self._skip_separators()
                chain.append(Node("and" if operator == "&&" else "or", (self._pipeline(depth),)))
            whole = Node("list", tuple(chain)) if chain[1:] else chain[0]
            parts.append(Node("background", (whole,)) if self._take("&") else whole)

    def _pipeline(self, depth: int) -> Node:
        negated = False
        while keyword := self._take("!", "time"):
            negated ^= keyword == "!"
        parts = [self._command(depth + 1)]
        while self._take("|", "|&"):
            self._skip_separators()
            parts.append(self._command(depth + 1))
        node = Node("pipe", tuple(parts)) if parts[1:] else parts[0]
        return Node("not", (node,)) if negated else node

    def _block(self, depth: int, opener: str, closer: str) -> Node:
        self._skip_separators()
        self._take(opener)
        body = self.sequence(depth)
        self._take(closer)
        return body

    def _command(self, depth: int) -> Node:
        if not self.rest or self.rest[-1] in _ENDS:
            return Node("list")
        token = self.rest.pop()
        if depth > _MAX_DEPTH:
            return Node("list")
        if isinstance(token, Statement):
            return self._statement(token, depth)
        if token == "{":
            return self._block(depth, "", "}")
        if token == "(":
            return Node("subshell", (self._block(depth, "", ")"),))
        if token == "if":
            return self._if(depth)
        if token in ("while", "until"):
            condition = self.sequence(depth)
            return Node(
                "while" if token == "while" else "until", (condition, self._block(depth, "do", "done"))
            )
        return Node("list")

    def _statement(self, statement: Statement, depth: int) -> Node:
        words = statement.words
        if words[0].text == "for":
            return Node("for", (self._block(depth, "do", "done"),), words[1:2])
        if words[0].text == "case":
            return self._case(words, depth)
        if self.rest[-2:] == [")", "("]:
            del self.rest[-2:]
            self._skip_separators()
            return Node("function", (self._command(depth + 1),), words[:1])
        return Node("simple", (), words, statement)

    def _if(self, depth: int) -> Node:
        condition = self.sequence(depth)
        self._take("then")
        body = self.sequence(depth)
        if depth < _MAX_DEPTH and self._take("elif"):
            return Node("if", (condition, body, self._if(depth + 1)))
        return Node("if", (condition, body, self._block(depth, "else", "fi")))

    def _case(self, header: tuple[Word, ...], depth: int) -> Node:
        arms, patterns = [], list(header[3:])
        while self.rest and (token := self.rest.pop()) != "esac":
            if isinstance(token, Statement):
                patterns += token.words
            elif token == ")":
                arms.append(Node("arm", (self.sequence(depth),), tuple(patterns)))
                patterns = []
        return Node("case", tuple(arms), header[1:2])
