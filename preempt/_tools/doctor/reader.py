"""Goes once through the commands of a script, and sorts them into three groups.

A command is harmless, or it starts training, or it is not followed. Only the programs that `programs` lists
count as harmless, so whatever we have not thought of is reported. A file that the script sources, and a shell
that it starts, get a reader of their own. What that reader finds is reported at the line that calls it.
"""

from __future__ import annotations

import bisect
import dataclasses
import itertools
import os
import re
from dataclasses import replace
from typing import TYPE_CHECKING

from preempt._tools.doctor import programs, shell
from preempt._tools.doctor.code import PythonFiles
from preempt._tools.doctor.launch import DEVICES, SETTINGS, Command, Launch
from preempt._tools.doctor.report import Finding, TextChange
from preempt._tools.doctor.shell import Place
from preempt._tools.doctor.source import ScriptText
from preempt._tools.doctor.variables import NEW_EACH_TIME, SUBSTITUTED, ShellScope, Word
from preempt._tools.doctor.wrappers import NotFollowed, unwrap

if TYPE_CHECKING:
    from tree_sitter import Node

_MAX_DEPTH = 5
_CHANGES_THE_STOP = re.compile(r"preempt\.(mode|signal|requeue|chain|dir)=|(^|[\s(])timeout\s")
_RECIPE = "It can follow the form `srun preempt run -- python train.py`, which docs/doctor.md explains."


@dataclasses.dataclass
class ScriptReader:
    source: ScriptText
    python: PythonFiles
    scope: ShellScope
    caller: Launch | None = None
    """The command that has started this shell, unless it is the batch shell."""
    depth: int = 0
    launches: list[Launch] = dataclasses.field(default_factory=list)
    findings: list[Finding] = dataclasses.field(default_factory=list)
    commands: list[Command] = dataclasses.field(default_factory=list)
    comments: list[tuple[int, int]] = dataclasses.field(default_factory=list)
    has_own_handling: bool = False
    _launch_starts: list[int] = dataclasses.field(default_factory=list)
    _emptied: list[tuple[str, Place, TextChange]] = dataclasses.field(default_factory=list)

    def read(self, *, is_certain: bool = True) -> ScriptReader:
        self.scope.count(len(self.source.text))
        interpreter = re.match(r"#! *(?:\S*/env +(?:-S +)?)?(?:\S*/)?(\S+)", self.source.text)
        if interpreter and interpreter[1] not in programs.SHELLS:
            self._doubt(0, f"This is a script for {interpreter[1]}, and not for bash or sh.")
            return self
        syntax = shell.parse(self.source.text, is_certain=is_certain)
        if syntax.unreadable_at is not None:
            self._doubt(syntax.unreadable_at, "There is a syntax error here, or a rare form of syntax.")
        self.comments = syntax.comments
        self.scope.uncertain |= syntax.uncertain_variables
        for node, place in syntax.statements:
            try:
                self._statement(node, place)
            except NotFollowed as reason:
                self._doubt(node.start_byte, str(reason))
        self._report_emptied_files()
        return self

    def _doubt(self, at: int, why: str) -> None:
        message = f"{why} So the doctor has not followed this line. {_RECIPE}"
        self.findings.append(Finding("warning", "not-followed", message, self.source.line(at)))

    def _statement(self, node: Node, place: Place) -> None:
        scope, text = self.scope, self.source.text
        if node.type == "variable_assignment":
            self._declare(scope.words([node], text), place, exports=False)
        elif node.type == "file_redirect":
            self._redirection(node, place)
        elif node.type == "function_definition":
            name = scope.words(node.named_children[:1], text)[0].text
            if programs.is_program(name):
                raise NotFollowed(f"This function takes the place of the program {name}.")
            scope.functions.add(name)
        else:
            parts = [child for child in node.children if not child.type.endswith("_redirect")]
            words = scope.words(parts, text)
            starts = {part.start_byte for part in parts if part.type == "variable_assignment"}
            assignments = list(itertools.takewhile(lambda word: word.start in starts, words))
            words = words[len(assignments) :]
            if not words:
                self._declare(assignments, place, exports=False)
            elif words[0].text not in scope.functions:  # We read a function where it is defined.
                self._command(words, assignments, place)

    def _command(self, words: list[Word], assignments: list[Word], place: Place) -> None:
        written = [word.text for word in words]
        if written[0] == "time" and written[1:]:  # It is a keyword of the shell, and no process.
            words = words[1:]
        command = Command(written, words[0].start, place)
        name, *arguments = (word.text for word in words)
        if "substitution" not in place.obstacle:
            self.commands.append(command)
        if name in programs.DECLARE:
            self._declare(words[1:], place, exports=name == "export")
        elif name in programs.SET_VARIABLES:
            self.scope.uncertain.update(arguments)
        elif name in ("cd", "pushd", "popd"):
            self._change_folder(name, arguments, place)
        elif name in ("source", ".") and arguments:
            self._sourced_file(arguments[0], command)
        elif name == "tee" and arguments and not re.search(r"(^| )(-\w*a|--append)", " ".join(arguments)):
            self._emptied.append((arguments[-1], place, TextChange(words[0].end, words[0].end, " -a")))
        elif not programs.is_harmless([name, *arguments]):
            self._possible_training(words, assignments, command)

    def _possible_training(self, words: list[Word], assignments: list[Word], command: Command) -> None:
        scope, place = self.scope, command.place
        env = {variable: scope.value(variable) for variable in SETTINGS if variable in scope.exported}
        env |= {variable: scope.value(variable) for variable in DEVICES if variable in scope.values}
        env.update(word.text.partition("=")[::2] for word in assignments)
        words, launch = unwrap(words, replace(self.caller or Launch(command), env=env))
        launches = self._program(words, launch, command)
        if not launches:
            return
        if place.obstacle:
            raise NotFollowed(f"Training starts {place.obstacle}.")
        if self.caller and place.in_background:
            raise NotFollowed("Training starts in the background.")
        self.launches += launches
        self._launch_starts.append(command.start)

    def _declare(self, words: list[Word], place: Place, *, exports: bool) -> None:
        for word in words:
            if re.fullmatch("-[aAgirx]+", word.text):
                exports = exports or "x" in word.text
                continue
            found = re.fullmatch(r"([A-Za-z_]\w*)(?:(=|\+=|\[)(.*))?", word.text, re.DOTALL)
            if not found:
                raise NotFollowed(f"The doctor cannot tell which variables {word.text} sets.")
            name, operator, value = found.groups()
            if exports:
                self.scope.exported.add(name)
            if not operator:
                continue
            self.scope.values[name] = value
            is_plain = operator == "=" and not value.startswith("(")
            if not is_plain or not place.is_certain:
                self.scope.uncertain.add(name)
            if name in self.scope.uncertain and _CHANGES_THE_STOP.search(value):
                raise NotFollowed(f"The value of {name} is not certain, and may change how training stops.")

    def _change_folder(self, name: str, arguments: list[str], place: Place) -> None:
        if "substitution" in place.obstacle:
            return
        folder = os.path.expanduser(arguments[-1] if arguments else "~")
        is_known = place.is_certain and name != "popd" and folder != "-"
        self.scope.values["PWD"] = os.path.join(self.scope.value("PWD"), folder) if is_known else "$PWD"

    def _redirection(self, node: Node, place: Place) -> None:
        operator = next(child for child in node.children if not child.is_named)
        targets = self.scope.words(node.children_by_field_name("destination"), self.source.text)
        if len(targets) > 1:
            raise NotFollowed("This command goes on after a redirection.")
        if targets and operator.type in (">", "&>", ">|"):
            self.python.files.written.add(os.path.basename(targets[0].text))
            change = TextChange(operator.start_byte, operator.end_byte, operator.type.rstrip("|") + ">")
            self._emptied.append((targets[0].text, place, change))

    def _report_emptied_files(self) -> None:
        for name, place, change in self._emptied:
            first, after = (bisect.bisect_left(self._launch_starts, offset) for offset in place.span)
            is_kept = name.startswith(("/dev/", "$(tee.")) or NEW_EACH_TIME.search(name)
            if first < after and not is_kept:
                message = f"Each restart empties {name}. Append to it, with `>>` or `tee -a`."
                line = self.source.line(change.start)
                self.findings.append(Finding("error", "logs-truncated", message, line, (change,)))

    def _program(self, words: list[Word], launch: Launch, command: Command) -> list[Launch]:
        """The trainings that the innermost program of a command starts."""
        texts = [word.text for word in words]
        if not words or programs.is_harmless(texts):
            return []
        name, target = programs.name_of(texts[0]), programs.python_target(texts)
        if name in programs.OWN_HANDLING:
            self.has_own_handling = True
            raise NotFollowed(f"With `{name}`, the script may stop training or bring the job back by itself.")
        if name in programs.SHELLS or name.endswith(".sh"):
            return self._shell(texts, launch.under("wrapper", words[0]), command)
        runs_a_file = name in programs.LAUNCHERS or programs.PYTHON.fullmatch(name) or name.endswith(".py")
        if runs_a_file and not target:
            raise NotFollowed("The doctor cannot tell which Python file runs here.")
        is_for_auto = "--auto" in launch.run_options and programs.is_plain_program(texts)
        if not runs_a_file and not is_for_auto:
            raise NotFollowed(f"The doctor cannot tell whether {texts[0]} trains, or what it starts.")
        is_launcher = name in programs.LAUNCHERS
        if " ".join(target[:2]).removeprefix("-m ") in programs.LAUNCHER_MODULES:
            is_launcher, target = True, programs.python_target(target[2:])
        launch = launch.under("launcher" if is_launcher else "python", words[0])
        code = self.python.read(target, launch.env.get("PWD", "$PWD"))
        is_protected = code.has_guard or launch.has("supervisor")
        if not is_protected and programs.SIDE_WORK.match(programs.name_of(code.name)):
            message = f"{code.name} does not look like training. After a stop it runs again from its start."
            self.findings.append(Finding("note", "no-guard", message, self.source.line(command.start)))
            return []
        return [replace(launch, arguments=tuple(target), code=code)]

    def _shell(self, words: list[str], launch: Launch, command: Command) -> list[Launch]:
        arguments = words if words[0].endswith(".sh") else words[1:]
        flags = list(itertools.takewhile(re.compile(r"[-+].*|pipefail|errexit").fullmatch, arguments))
        if len(flags) == len(arguments) or "-s" in flags:
            raise NotFollowed("This shell reads its commands from its input.")
        name = arguments[len(flags)]
        if any(re.fullmatch(r"-[a-z]*c[a-z]*", flag) for flag in flags):
            name, text = "the text after -c", SUBSTITUTED.sub("${SUBSTITUTED}", name)
        else:
            text = self._text_of(name, launch.env.get("PWD", "$PWD"))
        inner = ScriptReader(ScriptText(text), self.python, self.scope.of_child(launch.env), launch)
        return self._read_inner(name, inner, command)

    def _sourced_file(self, name: str, command: Command) -> None:
        folder = self.scope.value("PWD")
        if programs.ENVIRONMENT_FILE.search(name):
            file = self.python.files.find(name, folder)
            if file and re.search(r"(?m)^[ \t]*(trap\b|(export )?PREEMPT_)", file.text):
                raise NotFollowed(f"The file {name} sets a trap or an option of preempt.")
            return
        inner = ScriptReader(ScriptText(self._text_of(name, folder)), self.python, self.scope)
        if self._read_inner(name, inner, command):
            raise NotFollowed("Training starts in a sourced file.")
        if any(one.words[0] == "exec" for one in inner.commands):
            raise NotFollowed(f"The file {name} calls exec.")

    def _text_of(self, name: str, folder: str) -> str:
        file = self.python.files.find(name, folder)
        if not file:
            raise NotFollowed(f"The file {name} cannot be read from here.")
        return file.text

    def _read_inner(self, name: str, inner: ScriptReader, command: Command) -> list[Launch]:
        if self.depth == _MAX_DEPTH:
            raise NotFollowed("The scripts call one another too deeply.")
        inner.depth = self.depth + 1
        inner.read(is_certain=command.place.is_certain or inner.scope is not self.scope)
        self.has_own_handling |= inner.has_own_handling
        for finding in inner.findings:
            message = f"In {name}, line {finding.line}: {finding.message}"
            self.findings.append(
                Finding(finding.severity, finding.code, message, self.source.line(command.start))
            )
        return inner.launches
