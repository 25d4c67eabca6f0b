"""Enough of the shell's grammar to see which commands a script would start. Nothing is run.

`shlex` will not do: it knows neither `$(...)` nor here-documents, and gives no positions. The commands of
every branch and function are listed in the order in which they stand; `syntax` finds how they nest.
"""

from __future__ import annotations

import dataclasses
import re
import signal
from collections.abc import Iterator

_OPERATOR = re.compile(r"&>>?|\d*(?:<<<|<<-?|>>|>&|<&|>\||[<>](?!\())|&&|\|\||\|&|;;|[;&|\n)]|\((?!\()")
_BLANK = re.compile(r"(?:[ \t\r]|\\\n)*")
ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
_VARIABLE = re.compile(
    r"\$(?:([A-Za-z_]\w*|[1-9?!])|\{(PIPESTATUS\[0\]|[A-Za-z_]\w*|[1-9?!])(\[[@*]\])?(?::?[-=]([^{}]*))?\})"
)
_KEYWORDS = ("if", "then", "elif", "else", "while", "until", "do", "!", "{", "time")
_CLOSERS = ("fi", "done", "esac", "}")
INERT = frozenset(
    ": true false echo printf date cat cd pwd ls cp mv rm mkdir touch ln tar rsync sync tee mail logger "  # noqa: SIM905
    "hostname nvidia-smi squeue sacct ps which type module export unset jobs disown grep tail head".split()
)
"""Commands that neither start training nor act on the job."""
_MAX_VALUE = 10_000  # Assignments can double a value on every line.


@dataclasses.dataclass(frozen=True)
class Word:
    text: str
    start: int
    end: int
    """Offsets in the script. All words that one variable expands to have that variable's offsets."""


@dataclasses.dataclass(eq=False)
class Command:
    words: list[Word] = dataclasses.field(default_factory=list)
    env: dict[str, str] = dataclasses.field(default_factory=dict)
    """The variables that the script exports to this command."""
    variables: dict[str, str] = dataclasses.field(default_factory=dict)
    redirects: list[tuple[Word, Word]] = dataclasses.field(default_factory=list)
    then: str = ""
    """The operator after this command, such as `&` or `|`."""


@dataclasses.dataclass(frozen=True, eq=False)
class Statement:
    """A simple command, or an assignment, as it is written."""

    words: tuple[Word, ...]
    command: Command | None
    end: int
    """The offset after its last word or redirection."""


@dataclasses.dataclass
class Program:
    tokens: list[Statement | str] = dataclasses.field(default_factory=list)
    """The statements, and the keywords and operators between them."""
    commands: list[Command] = dataclasses.field(default_factory=list)
    comments: list[Word] = dataclasses.field(default_factory=list)


def parse(text: str, env: dict[str, str] | None = None) -> Program:
    """The commands of a script, with the variables that it sets expanded, and the others left as written."""
    program = Program()
    variables = dict(env or {})
    exported = set(variables)
    blocks: list[int] = []  # For each open block, the number of commands before it.
    for raw, redirects, then in _statements(text, program.comments):
        targets = [
            (operator, dataclasses.replace(to, text="".join(expand(to.text, variables))))
            for operator, to in redirects
        ]
        if len(raw) > 1 and raw[0].text == "function":
            program.tokens += [
                Statement((raw[1],), None, raw[1].end),
                *["(", ")"] * (then != "(" or len(raw) > 2),
            ]
            del raw[:2]
        while raw and raw[0].text in (*_KEYWORDS, *_CLOSERS):
            program.tokens.append(keyword := raw.pop(0).text)
            if keyword in ("{", "if", "do"):
                blocks.append(len(program.commands))
            elif keyword in ("}", "fi", "done") and blocks:
                for inner in program.commands[blocks.pop() :]:
                    inner.redirects += targets
        written, command = tuple(raw), None
        exporting = bool(raw) and raw[0].text == "export"
        if exporting or (raw and raw[0].text in ("local", "declare", "readonly")):
            exporting = exporting or "-x" in (word.text for word in raw)
            if exporting:
                exported.update(word.text.partition("=")[0] for word in raw[1:])
            raw = [word for word in raw if ASSIGNMENT.match(word.text)]
        assigned = {}
        while raw and (found := ASSIGNMENT.match(raw[0].text)):
            name, adding, value = found.groups()
            if value.startswith("("):
                items = (item.text for line, _, _ in _statements(value[1:-1], []) for item in line)
                value = "".join(f" {part}" for item in items for part in expand(item, variables))
            else:
                value = "".join(expand(value, variables, split=False))
            assigned[name] = ((variables.get(name, "") if adding else "") + value)[:_MAX_VALUE]
            del raw[0]
        if not raw:
            variables = variables | assigned
        words = [Word(part, word.start, word.end) for word in raw for part in expand(word.text, variables)]
        if words:
            passed = {name: variables[name] for name in exported & variables.keys()} | assigned
            program.commands.append(command := Command(words, passed, variables, targets, then))
        if written:
            end = max(word.end for word in (*written, *(to for _, to in redirects)))
            program.tokens.append(Statement(written, command, end))
        program.tokens.append(then)
    return program


def signal_name(word: str) -> str:
    """`USR1` for `SIGUSR1`, `usr1` and `10`, as `trap`, `kill` and `timeout` take them."""
    by_number = {str(int(each)): each.name for each in signal.Signals} | {"0": "EXIT"}
    return by_number.get(word, word).upper().removeprefix("SIG")


def seconds(word: str) -> float | None:
    """A duration of `sleep` or `timeout`."""
    found = re.fullmatch(r"(\d{1,9}(?:\.\d*)?)([smhd]?)", word)
    return float(found[1]) * {"m": 60, "h": 3600, "d": 86400}.get(found[2], 1) if found else None


def _statements(text: str, comments: list[Word]) -> Iterator[tuple[list[Word], list[tuple[Word, Word]], str]]:
    """Each simple command's words as written, its redirections, and the operator that ends it."""
    words: list[Word] = []
    redirects: list[tuple[Word, Word]] = []
    heredoc_ends: list[str] = []
    redirect = None
    at = 0
    while (at := _skip(_BLANK, text, at)) < len(text):
        start = at
        if text[at] == "#":
            at = _skip(re.compile(".*"), text, at)
            comments.append(Word(text[start:at], start, at))
        elif operator := _OPERATOR.match(text, at):
            at = operator.end()
            if _in_test(words) and operator[0] != ";":
                words += [Word(operator[0], start, at)] * (operator[0] != "\n")
                continue
            if re.search("[<>]", operator[0]):
                redirect = Word(operator[0], start, at)
                continue
            yield words, redirects, operator[0]
            words, redirects = [], []
            while heredoc_ends and operator[0] == "\n":
                last = re.compile(rf"^\t*{re.escape(heredoc_ends.pop(0))}$", re.MULTILINE).search(text, at)
                at = last.end() if last else len(text)
        else:
            at = _end(text, at)
            word = Word(text[start:at], start, at)
            if redirect is None:
                words.append(word)
            elif redirect.text in ("<<", "<<-"):
                heredoc_ends.append(re.sub(r"""["'\\]""", "", word.text))
            else:
                redirects.append((redirect, word))
            redirect = None
    yield words, redirects, ""


def _in_test(words: list[Word]) -> bool:
    """Whether a `[[` is open, in which operators are plain words."""
    first = next((word.text for word in words if word.text not in _KEYWORDS), "")
    return first == "[[" and words[-1].text != "]]"


def _skip(pattern: re.Pattern[str], text: str, at: int) -> int:
    return found.end() if (found := pattern.match(text, at)) else at


def _end(text: str, start: int, *, one_group: bool = False) -> int:
    """Where the word at `start` ends, or with `one_group` the first quote or bracket in it."""
    closers: list[str] = []
    at = start
    while at < len(text):
        char, closer = text[at], closers[-1] if closers else ""
        before = text[at - 1] if at > start else ""
        if char == closer:
            closers.pop()
            if one_group and not closers:
                return at + 1
        elif closer == "'":
            pass
        elif char == "\\":
            at += 1
        elif char in "({" and before == "$":
            closers.append(")" if char == "(" else "}")
        elif char in '"`' or (char == "'" and closer != '"'):
            closers.append(char)
        elif char == "(" and (closer == ")" or (not closer and before in ("", "=", "<", ">"))):
            closers.append(")")
        elif char == "#" and closer == ")" and before.isspace():
            at = _skip(re.compile(".*"), text, at) - 1
        elif not closer and at > start and char in " \t\r\n;&|<>()":
            break
        at += 1
    return min(at, len(text))


def expand(raw: str, variables: dict[str, str], *, split: bool = True) -> list[str]:
    """The words that one written word becomes."""
    words = [""]
    quote = ""
    at = 0
    while at < len(raw):
        char, end = raw[at], at + 1
        if char == quote or (not quote and char in "\"'"):
            quote = "" if quote else char
        elif quote == "'":
            words[-1] += char
        elif char == "\\" and (not quote or raw[end : end + 1] in '$`"\\\n'):
            words[-1] += raw[end : end + 1].strip("\n")
            end += 1
        elif raw.startswith(("$(", "`"), at):
            end = _end(raw, at, one_group=True)
            # We cannot know a substitution's output. Keep only the program's name, as one word.
            words[-1] += "$(" + "".join(re.findall(r"\w+", raw[at:end])[:1]) + ")"
        elif found := _VARIABLE.match(raw, at):
            end = found.end()
            default = found[0] if found[4] is None else found[4].strip("\"'")
            value = variables.get(found[1] or found[2], default)
            first, *rest = re.split(r"\s+", value) if split and (not quote or found[3]) else [value]
            words[-1] += first
            words += rest
        else:
            words[-1] += char
        at = end
    return [word for word in words if word] or [""] * (raw in ("''", '""'))
