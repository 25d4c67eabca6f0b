"""Runs a batch script in thought, against a `JobModel`, to find all the ways in which the job can end.

Nothing is executed. The interpreter knows exit codes, variables, tests on them, traps, `wait` and `kill`. At
a condition that it cannot decide, it goes both ways, so each step maps a set of states to a set of states.
Things happen to the job only while the script waits for its training. Ways that never get there are dropped.

Patterns for traps and chains would be shorter. But what a trap does to a job depends on which signal comes
first, on `wait`, and on `$?` several lines later, and patterns get that wrong.
"""

from __future__ import annotations

import dataclasses
import fnmatch
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Literal

from preempt._doctor import conditions, shell, syntax
from preempt._doctor.job_model import JobModel, ModelJob, Stimulus, Submission, killed_by
from preempt._doctor.launch import REQUEUES, SUBMITS
from preempt._doctor.shell import ASSIGNMENT, INERT, Statement, signal_name
from preempt._doctor.signal_path import IGNORED_BY_DEFAULT
from preempt._doctor.syntax import Node

_TRAINING_PID, _OTHER_PID = "1000001", "1000002"
_MAX_STEPS, _MAX_DEPTH, _MAX_ROUNDS = 100_000, 8, 4
_DECLARATIONS = ("export", "local", "declare", "readonly")
_LONG_SLEEP_S = 30


class TooIntricate(Exception):
    """The script has more ways through it than are worth following."""


@dataclasses.dataclass(frozen=True)
class _Trap:
    text: str
    start: int
    end: int


@dataclasses.dataclass(frozen=True)
class _Shell:
    job: ModelJob
    status: int | None = 0
    """`$?`, if it is known."""
    flow: Literal["on", "break", "continue", "return", "exit", "dead"] = "on"
    traps: frozenset[tuple[str, _Trap]] = frozenset()
    options: frozenset[str] = frozenset()
    variables: frozenset[tuple[str, str]] = frozenset()

    def assign(self, values: dict[str, str]) -> _Shell:
        return replace(self, variables=frozenset((dict(self.variables) | values).items()))

    def expand(self, text: str, *, split: bool = True) -> list[str]:
        status = {} if self.status is None else {"?": str(self.status)}
        return shell.expand(text, dict(self.variables) | status, split=split)


@dataclasses.dataclass(frozen=True)
class _Scope:
    depth: int = 0
    tested: bool = False
    """A failure here is looked at, so `set -e` does not end the script."""
    in_loop: bool = False
    in_trap: bool = False
    span: tuple[int, int] | None = None
    """For text that is not the script's own: the stretch of the script that stands for it."""


def endings(model: JobModel, upcoming: tuple[Stimulus, ...]) -> list[ModelJob]:
    """The states in which the job can end after `upcoming`. Empty if the script cannot be followed."""
    interpreter = _Interpreter(model)
    try:
        states = interpreter.run(
            model.plan.tree, [_Shell(ModelJob(upcoming), options=model.plan.shell_options)], _Scope()
        )
        states = [after for state in states for after in interpreter.leave(state)]
    except (TooIntricate, RecursionError):
        return []
    ended = (job for state in states for job in model.script_ends(state.job, state.status))
    return list(dict.fromkeys(job for job in ended if len(job.upcoming) < len(upcoming)))


def _merge(states: Iterable[_Shell]) -> list[_Shell]:
    """States that differ only in variables become one, which forgets those variables."""
    merged: dict[_Shell, frozenset[tuple[str, str]]] = {}
    for state in states:
        key = replace(state, variables=frozenset())
        merged[key] = merged.get(key, state.variables) & state.variables
    return [replace(key, variables=variables) for key, variables in merged.items()]


def _split(states: list[_Shell]) -> tuple[list[_Shell], list[_Shell], list[_Shell]]:
    """Those whose last command may have succeeded, those where it may have failed, and those leaving."""
    going = [state for state in states if state.flow == "on"]
    return (
        [replace(state, status=0) for state in going if not state.status],
        [replace(state, status=state.status or 1) for state in going if state.status != 0],
        [state for state in states if state.flow != "on"],
    )


class _Interpreter:
    def __init__(self, model: JobModel) -> None:
        self._model, self._plan = model, model.plan
        self._functions: dict[str, Node] = {}
        self._background_node: Node | None = None
        """The background command that holds the launch line."""
        self._steps = 0

    def run(self, node: Node, states: list[_Shell], scope: _Scope) -> list[_Shell]:
        self._steps += len(states)
        if self._steps > _MAX_STEPS:
            raise TooIntricate
        going = [state for state in states if state.flow == "on"]
        step: Callable[[Node, list[_Shell], _Scope], Iterable[_Shell]] = getattr(self, f"_{node.kind}")
        return _merge([*(step(node, going, scope) if going else ()), *(s for s in states if s.flow != "on")])

    def leave(self, state: _Shell) -> list[_Shell]:
        """Run the trap on EXIT, which bash does also when a signal kills it."""
        return [state] if state.flow == "dead" else self._trap(replace(state, flow="on"), "EXIT", _Scope())

    # One method for each kind of node.

    def _list(self, node: Node, states: list[_Shell], scope: _Scope) -> list[_Shell]:
        for child, following in zip(node.children, [*node.children[1:], None], strict=False):
            is_tested = following is not None and following.kind in ("and", "or")
            states = self.run(child, states, replace(scope, tested=scope.tested or is_tested))
        return states

    def _and(self, node: Node, states: list[_Shell], scope: _Scope) -> list[_Shell]:
        passed, failed, _ = _split(states)
        taken, left = (passed, failed) if node.kind == "and" else (failed, passed)
        return self.run(node.children[0], taken, scope) + left

    _or = _and

    def _not(self, node: Node, states: list[_Shell], scope: _Scope) -> list[_Shell]:
        passed, failed, gone = _split(self.run(node.children[0], states, replace(scope, tested=True)))
        return [replace(state, status=int(not state.status)) for state in passed + failed] + gone

    def _if(self, node: Node, states: list[_Shell], scope: _Scope) -> list[_Shell]:
        condition, then, otherwise = node.children
        passed, failed, gone = _split(self.run(condition, states, replace(scope, tested=True)))
        if not otherwise.children:
            failed = [replace(state, status=0) for state in failed]
        return self.run(then, passed, scope) + self.run(otherwise, failed, scope) + gone

    def _while(self, node: Node, states: list[_Shell], scope: _Scope) -> Iterator[_Shell]:
        for _ in range(_MAX_ROUNDS):
            passed, failed, gone = _split(self.run(node.children[0], states, replace(scope, tested=True)))
            staying, done = (passed, failed) if node.kind == "while" else (failed, passed)
            yield from [*gone, *(replace(state, status=0) for state in done)]
            states, left = self._round(node.children[1], staying, scope)
            yield from left
        yield from (replace(state, status=None) for state in states if state.job.training != "running")

    _until = _while

    def _for(self, node: Node, states: list[_Shell], scope: _Scope) -> list[_Shell]:
        unknown = {word.text: f"${word.text}" for word in node.words}
        going, left = self._round(node.children[0], [state.assign(unknown) for state in states], scope)
        again, left_later = self._round(node.children[0], going, scope)
        return going + left + again + left_later

    def _round(self, body: Node, states: list[_Shell], scope: _Scope) -> tuple[list[_Shell], list[_Shell]]:
        """One round of a loop: the states that go on with it, and those that leave it."""
        after = self.run(body, states, replace(scope, in_loop=True))
        going = [replace(state, flow="on") for state in after if state.flow in ("on", "continue")]
        left = [state for state in after if state.flow not in ("on", "continue")]
        return going, [replace(state, flow="on") if state.flow == "break" else state for state in left]

    def _case(self, node: Node, states: list[_Shell], scope: _Scope) -> Iterator[_Shell]:
        for state in states:
            subject = "".join(state.expand(node.words[0].text, split=False)) if node.words else ""
            for arm in node.children:
                patterns = ["".join(state.expand(word.text, split=False)) for word in arm.words]
                matches = "*" in patterns or (
                    "$" not in subject and any(fnmatch.fnmatchcase(subject, one) for one in patterns)
                )
                if matches or "$" in subject + "".join(patterns):
                    yield from self.run(arm.children[0], [state], scope)
                if matches:
                    break
            else:
                yield replace(state, status=0)

    def _function(self, node: Node, states: list[_Shell], _scope: _Scope) -> list[_Shell]:
        self._functions[node.words[0].text] = node.children[0]
        return states

    def _subshell(self, node: Node, states: list[_Shell], scope: _Scope) -> Iterator[_Shell]:
        for state in states:
            if self._holds_launch(node):
                yield from self._foreground(self._start(state, node), scope, self._code_of(node))
                continue
            for after in self.run(node.children[0], [state], scope):
                yield replace(state, job=after.job, status=after.status)

    def _pipe(self, node: Node, states: list[_Shell], scope: _Scope) -> Iterator[_Shell]:
        if not self._holds_launch(node):
            after = self._list(node, states, replace(scope, tested=True))
            yield from (replace(state, status=None) for state in after)
            return
        for state in states:
            yield from self._foreground(self._start(state, node), scope, self._code_of(node))

    def _background(self, node: Node, states: list[_Shell], scope: _Scope) -> Iterator[_Shell]:
        [child] = node.children
        for state in states:
            if self._holds_launch(child):
                pid = _OTHER_PID if child.kind == "pipe" else _TRAINING_PID
                self._background_node = child
                yield replace(self._start(state, child).assign({"!": pid}), status=0)
            else:
                job = self._note_submissions(state.job, child)
                yield replace(state.assign({"!": _OTHER_PID}), job=job, status=0)

    def _simple(self, node: Node, states: list[_Shell], scope: _Scope) -> Iterator[_Shell]:
        assert node.statement is not None
        for state in states:
            if node.command is self._plan.launch.command:
                yield from self._launch(state, node, scope)
                continue
            for after in self._statement(state, node.statement, scope):
                for settled in self._act_on_signals(after, scope):
                    yield from self._check(settled, scope)

    # The launch line, and waiting for it.

    def _holds_launch(self, node: Node, depth: int = 0) -> bool:
        called = (self._functions.get(each.words[0].text) for each in node.walk() if each.kind == "simple")
        return bool(node.path_to(self._plan.launch.command)) or (
            depth < _MAX_DEPTH and any(self._holds_launch(body, depth + 1) for body in called if body)
        )

    def _code_of(self, node: Node) -> Callable[[_Shell], int | None]:
        """The exit code of a pipeline or a subshell that holds the launch line."""
        commands = [each.command for each in node.walk() if each.kind == "simple"]
        if commands[-1:] == [self._plan.launch.command]:
            return lambda state: state.job.code
        if node.kind == "pipe" and node.children[0].command is self._plan.launch.command:
            return lambda state: state.job.code if "pipefail" in state.options else 0
        return lambda _: None

    def _note_submissions(self, job: ModelJob, node: Node) -> ModelJob:
        """For commands that run beside the batch shell, which are not followed."""
        bodies = [
            node,
            *(self._functions.get(each.words[0].text, node) for each in node.walk() if each.words),
        ]
        texts = (" ".join(word.text for word in each.words) for body in bodies for each in body.walk())
        return replace(job, unfollowed="a subshell") if any(map(SUBMITS.search, texts)) else job

    def _start(self, state: _Shell, node: Node) -> _Shell:
        job = state.job
        if job.training == "unstarted":
            inner = next((layer.name for layer in self._plan.launch.layers if layer.submits), job.unfollowed)
            job = self._note_submissions(replace(job, training="running", unfollowed=inner), node)
        return replace(state, job=job)

    def _launch(self, state: _Shell, node: Node, scope: _Scope) -> Iterator[_Shell]:
        if not self._plan.launch.replaces_shell:
            yield from self._foreground(self._start(state, node), scope, self._code_of(node))
            return
        for after in self._block(replace(self._start(state, node), traps=frozenset()), scope, yields=False):
            yield replace(after, status=after.job.code, flow="dead")

    def _foreground(
        self, state: _Shell, scope: _Scope, code: Callable[[_Shell], int | None]
    ) -> Iterator[_Shell]:
        for after in self._block(state, scope, yields=False):
            if after.flow != "on":
                yield after
                continue
            after = replace(after.assign({"PIPESTATUS[0]": str(after.job.code)}), status=code(after))
            for settled in self._act_on_signals(after, scope):
                yield from self._check(settled, scope)

    def _block(self, state: _Shell, scope: _Scope, *, yields: bool) -> Iterator[_Shell]:
        """Wait until training is over or the shell is dead. Only `wait` also `yields` to a trap."""
        job, traps = state.job, dict(state.traps)
        if any(name not in traps and name not in IGNORED_BY_DEFAULT for name in job.for_shell):
            untrapped = tuple(name for name in job.for_shell if name not in traps)
            yield from self._act_on_signals(replace(state, job=replace(job, for_shell=untrapped)), scope)
        elif not job.is_training or (
            yields and any(traps[name].text for name in job.for_shell if name in traps)
        ):
            yield state
        else:
            if job.for_shell and job.training == "running" and not yields:
                job = job.tell("The shell runs a trap only once its command has ended.")
            for after in self._model.advance(replace(job, for_shell=())):
                pending = tuple(dict.fromkeys((*job.for_shell, *after.for_shell)))
                yield from self._block(
                    replace(state, job=replace(after, for_shell=pending)), scope, yields=yields
                )

    def _wait(self, state: _Shell, arguments: list[str], scope: _Scope) -> Iterator[_Shell]:
        in_pipe = self._background_node is not None and self._background_node.kind == "pipe"
        if arguments and set(arguments) == {_OTHER_PID} and not in_pipe:
            yield replace(state, status=None)
            return
        for after in self._block(state, scope, yields=True):
            if after.flow != "on":
                yield after
            elif after.job.is_training:
                yield replace(after, status=killed_by(after.job.for_shell[0]))
            elif arguments and self._background_node:
                yield replace(after, status=self._code_of(self._background_node)(after))
            else:
                yield replace(after, status=0)

    def _sleep(self, state: _Shell, arguments: list[str], scope: _Scope) -> Iterator[_Shell]:
        job = state.job
        is_long = (shell.seconds("".join(arguments)) or 0) >= max(_LONG_SLEEP_S, self._plan.save_s)
        polls = scope.in_loop or "infinity" in arguments
        if not (job.training == "saving" and (is_long or polls)) and not (
            job.training == "running" and polls
        ):
            yield replace(state, status=0)
        if job.training == "saving" or (job.training == "running" and polls):
            yield from (replace(state, job=after, status=0) for after in self._model.advance(job))

    # Signals and traps.

    def _act_on_signals(self, state: _Shell, scope: _Scope) -> Iterator[_Shell]:
        if state.flow != "on" or not state.job.for_shell:
            yield state
            return
        name, *rest = state.job.for_shell
        state = replace(state, job=replace(state.job, for_shell=tuple(rest)))
        if name in dict(state.traps) or name in IGNORED_BY_DEFAULT:
            for after in self._trap(state, name, scope):
                yield from self._act_on_signals(after, scope)
        else:
            job = (
                state.job.tell(f"SIG{name} kills the batch shell.")
                if state.job.is_training and (state.job.is_alive or not self._plan.launch.has("srun"))
                else state.job
            )
            yield replace(state, job=job, status=killed_by(name), flow="dead" if name == "KILL" else "exit")

    def _trap(self, state: _Shell, name: str, scope: _Scope) -> list[_Shell]:
        if (trap := dict(state.traps).get(name)) is None:
            return [state]
        inner = _Scope(scope.depth, tested=name in ("ERR", "EXIT"), in_trap=True, span=(trap.start, trap.end))
        after = self._text(trap.text, state, inner)
        return [
            one if one.flow in ("exit", "dead") else replace(one, status=state.status, flow="on")
            for one in after
        ]

    def _check(self, state: _Shell, scope: _Scope) -> Iterator[_Shell]:
        """What follows a command that has failed: the trap on ERR, and `set -e`."""
        if state.flow != "on" or scope.tested or not state.status:
            yield state
            return
        for after in self._trap(state, "ERR", scope):
            yield replace(after, flow="exit") if "errexit" in after.options and after.flow == "on" else after

    def _text(self, text: str, state: _Shell, scope: _Scope) -> list[_Shell]:
        return self._call(syntax.tree(shell.parse(text)), state, scope)

    def _call(self, body: Node, state: _Shell, scope: _Scope) -> list[_Shell]:
        if scope.depth >= _MAX_DEPTH:
            raise TooIntricate
        after = self.run(body, [state], replace(scope, depth=scope.depth + 1))
        return [replace(one, flow="on") if one.flow == "return" else one for one in after]

    # Other commands.

    def _statement(self, state: _Shell, statement: Statement, scope: _Scope) -> Iterator[_Shell]:
        written = [word.text for word in statement.words]
        span = scope.span or (statement.words[0].start, statement.end)
        assigned = {}
        for substituted in re.findall(r"(?:\$\(|`)\s*(sbatch\s.*)", " ".join(written), re.DOTALL):
            state = replace(state, job=self._submit(state, substituted, span))
        written = written[written[0] in _DECLARATIONS :] or [":"]
        while written and (found := ASSIGNMENT.match(written[0])):
            del written[0]
            assigned[found[1]] = (
                f"${found[1]}" if found[2] else "".join(state.expand(found[3], split=False))[:999]
            )
        words = [part for word in written for part in state.expand(word)]
        if not words or statement.words[0].text in _DECLARATIONS:
            yield replace(state.assign(assigned), status=0)
        elif words[0] in self._functions:
            arguments = dict(zip("123456789", [*words[1:], *[""] * 9], strict=False))
            own = self._functions[words[0]]
            in_script = any(own is each for each in self._plan.tree.walk())
            yield from self._call(
                own, state.assign(arguments), replace(scope, span=None if in_script else span)
            )
        else:
            yield from self._command(
                state, words[words[0] == "exec" and bool(words[1:]) :], written, span, scope
            )

    def _command(
        self, state: _Shell, words: list[str], written: list[str], span: tuple[int, int], scope: _Scope
    ) -> Iterator[_Shell]:
        name, arguments, job = words[0].rpartition("/")[2], words[1:], state.job
        done = replace(state, status=0)
        if name in ("exit", "return"):
            given = "".join(arguments)
            code = (
                (int(given) % 256 if given.isdecimal() and len(given) < 9 else None)
                if arguments
                else state.status
            )
            yield replace(state, status=code, flow="exit" if name == "exit" else "return")
        elif name in ("break", "continue"):
            yield replace(done, flow="break" if name == "break" else "continue")
        elif name == "trap":
            yield replace(done, traps=_set_trap(state.traps, arguments, span))
        elif name == "set":
            yield replace(done, options=conditions.options(state.options, arguments))
        elif name == "wait":
            yield from self._wait(state, arguments, scope)
        elif name == "sleep":
            yield from self._sleep(state, arguments, scope)
        elif name in ("kill", "pkill", "killall", "scancel"):
            yield from self._kill(done, name, arguments)
        elif name not in INERT and REQUEUES.search(" ".join(words)):
            if job.is_alive or "incomplete" not in map(str.lower, arguments):
                yield from (replace(done, job=after) for after in self._model.requeue(job, Submission(*span)))
            else:
                yield done
        elif name == "sbatch" or (name not in INERT and re.search(r"\bsbatch\s", " ".join(words))):
            yield replace(done, job=self._submit(state, " ".join(written), span))
        elif name in ("source", ".") and re.search(
            r"\btrap\s|\bsbatch\s|\brequeue\s", text := self._read(arguments)
        ):
            yield from self._text(text, state, replace(scope, span=span))
        elif name in ("[", "[[", "test") or written[0].startswith("(("):
            holds = conditions.holds(written, lambda word: "".join(state.expand(word, split=False)))
            holds = not job.is_alive if " ".join(written) == conditions.JOB_IS_ENDING else holds
            changed = {each: f"${each}" for each in re.findall(r"(\w+) *(?:\+\+|--|[-+]?=(?!=))", written[0])}
            yield replace(state.assign(changed), status=None if holds is None else int(not holds))
        elif name in ("true", ":", "false"):
            yield replace(state, status=int(name == "false"))
        elif name == "ps" and _TRAINING_PID in arguments:
            yield replace(state, status=int(not job.is_training))
        elif name in INERT or name == "scontrol":
            # It may fail, but that matters only where the script asks.
            yield replace(state, status=None) if scope.tested and name not in ("echo", "printf") else done
        else:
            acts = scope.in_trap or SUBMITS.search(self._read(arguments if name in ("bash", "sh") else words))
            job = replace(job, unfollowed=words[0]) if acts and job.training != "unstarted" else job
            yield replace(state, job=job, status=None if scope.tested else 0)

    def _read(self, words: list[str]) -> str:
        return self._plan.files.read(words[0]) or "" if words else ""

    def _kill(self, state: _Shell, name: str, arguments: list[str]) -> Iterator[_Shell]:
        job, text = state.job, " " + " ".join(arguments)
        found = re.search(r" (?:-[sn] |--signal[ =]|-(?=[A-Z]{3}|\d+ ))(\w+)", text)
        signal = signal_name(found[1]) if found else "TERM"
        if signal == "EXIT":
            yield replace(state, status=int(not job.is_training) if _TRAINING_PID in arguments else None)
            return
        if name == "scancel":
            jobs = (
                self._model.signal_steps(job, signal, f"The script's SIG{signal}")
                if found
                else self._model.end(job, "cancelled")
            )
        elif name == "kill" and arguments[-1:] == [_OTHER_PID] and _TRAINING_PID not in arguments:
            jobs = iter([job])
        else:
            is_direct = self._background_node and self._background_node.command is self._plan.launch.command
            jobs = self._model.signal_launch(
                job, signal, surely=bool(is_direct) and _TRAINING_PID in arguments
            )
        yield from (replace(state, job=after) for after in jobs)

    def _submit(self, state: _Shell, written: str, span: tuple[int, int]) -> ModelJob:
        job, text = state.job, " ".join(state.expand(written, split=False))
        if self._plan.is_own_name(f"{written} {text}"):
            needs = re.search(r"after(ok|notok):", text)
            submission = Submission(*span, "" if not needs else "ok" if needs[1] == "ok" else "notok")
            return replace(
                job.tell("The script submits itself again."), successors=job.successors | {submission}
            )
        return (
            job if job.training == "unstarted" else replace(job, unfollowed="the script that sbatch is given")
        )


def _set_trap(
    traps: frozenset[tuple[str, _Trap]], arguments: list[str], span: tuple[int, int]
) -> frozenset[tuple[str, _Trap]]:
    action, *names = [word for word in arguments if word != "--"] or [""]
    if not names:
        action, names = "-", [action]
    chosen = {signal_name(name) for name in names}
    kept = frozenset((name, trap) for name, trap in traps if name not in chosen)
    return kept if action == "-" else kept | {(name, _Trap(action, *span)) for name in chosen}
