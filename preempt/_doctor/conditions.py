"""Decides the shell's tests, such as `[ $? -eq 124 ]`, where their values are known."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable

JOB_IS_ENDING = '[ -n "$(squeue -h -t COMPLETING -j $SLURM_JOB_ID)" ]'
"""A test that the doctor adds to scripts. It holds once the job is cancelled, requeued or out of time."""
_NUMERIC = {
    "-eq": operator.eq, "-ne": operator.ne, "-lt": operator.lt,
    "-le": operator.le, "-gt": operator.gt, "-ge": operator.ge,
}  # fmt: skip
_ARITHMETIC = {"==": "-eq", "!=": "-ne", "<": "-lt", "<=": "-le", ">": "-gt", ">=": "-ge"}


def holds(written: list[str], expand: Callable[[str], str]) -> bool | None:
    """Whether a `[`, `[[`, `test` or `((` command succeeds. None if that cannot be told."""
    if written[0].startswith("(("):
        words = re.findall(r"[=!<>]=?|&&|\|\||[^\s=!<>&|]+", written[0][2:-2])
        words = [f"${word}" if word.isidentifier() else _ARITHMETIC.get(word, word) for word in words]
        words += ["-ne", "0"] * (len(words) == 1)
    else:
        words = written[1:] if written[0] == "test" else written[1:-1]
    return _evaluate([expand(word) for word in words])


def _evaluate(words: list[str]) -> bool | None:
    for joints, decisive in ((("||", "-o"), True), (("&&", "-a"), False)):
        for at, word in enumerate(words[1:-1], 1):
            if word in joints:
                sides = _evaluate(words[:at]), _evaluate(words[at + 1 :])
                return decisive if decisive in sides else None if None in sides else not decisive
    if words[:1] == ["!"]:
        return None if (inner := _evaluate(words[1:])) is None else not inner
    if any(re.search(r"[$*?\[]", word) for word in words):
        return None
    match words:
        case [left, "=" | "==" | "!=" as relation, right]:
            return (left == right) != (relation == "!=")
        case [left, relation, right] if relation in _NUMERIC and re.fullmatch(
            r"\d{1,9} \d{1,9}", f"{left} {right}"
        ):
            return bool(_NUMERIC[relation](int(left), int(right)))
        case ["-z" | "-n" as kind, text]:
            return bool(text) == (kind == "-n")
        case [text]:
            return bool(text)
    return None


def options(before: frozenset[str], arguments: list[str]) -> frozenset[str]:
    """Which of `errexit` and `pipefail` are on after `set` or `bash` with these arguments."""
    text = re.sub(r"([-+])\w*e\w*", r"\1o errexit \g<0>", " ".join(arguments))
    on = set(before)
    for sign, name in re.findall(r"([-+])\w*o (errexit|pipefail)", text):
        (on.add if sign == "-" else on.discard)(name)
    return frozenset(on)
