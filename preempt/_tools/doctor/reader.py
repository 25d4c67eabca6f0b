"""Goes once through the commands of a script, and sorts them into three groups.

A command is harmless, or it starts training, or it is not followed. Only the programs that `programs` lists
count as harmless, so whatever we have not thought of is reported. Any method may raise `NotFollowed`, which
becomes a warning at the current statement. The reader then goes on with the next one.

A file that the script sources, and a shell that it starts, get a reader of their own. What that reader finds
is reported at the line that calls it.
"""

from __future__ import annotations

import bisect
import itertools
import os
import re
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from preempt._tools.doctor import programs, shell
from preempt._tools.doctor.launch import DEVICE_VARIABLES, RELEVANT_VARIABLES, Launch, LayerKind, ShellCommand
from preempt._tools.doctor.report import Finding, TextChange
from preempt._tools.doctor.shell import Place
from preempt._tools.doctor.source import ScriptText
from preempt._tools.doctor.training_code import PythonFiles
from preempt._tools.doctor.variables import COMMAND_OUTPUT, NEW_EACH_START, ShellScope, Word
from preempt._tools.doctor.wrappers import NotFollowed, unwrap

if TYPE_CHECKING:
    from tree_sitter import Node

_MAX_DEPTH = 5
_SHEBANG = re.compile(r"#! *(?:\S*/env +(?:-S +)?)?(?:\S*/)?(?P<interpreter>\S+)")
_DECLARATION = re.compile(r"(?P<name>[A-Za-z_]\w*)(?:(?P<operator>=|\+=|\[)(?P<value>.*))?", re.DOTALL)
_CHANGES_THE_STOP = re.compile(r"preempt\.(mode|signal|requeue|chain|dir)=|(^|[\s(])timeout\s")
"""Matches a value that would change how training stops, if a launch line used it."""
_SHELL_FLAG = re.compile(r"[-+].*|pipefail|errexit")
_APPEND_FLAG_OF_TEE = re.compile(r"(^| )(-\w*a|--append)")
_RECIPE = "It can follow the form `srun preempt run -- python train.py`, which docs/doctor.md explains."


class _TruncatedFile(NamedTuple):
    """A file that `>` or `tee` empties each time the script runs."""

    name: str
    span: tuple[int, int]
    """The offsets of the code whose output goes to the file."""
    fix: TextChange
    """The change that would append to the file instead."""


class ScriptReader:
    """Reads one script. Call `read`, and then take the results from the attributes.

    `scope` has the variables of the shell that runs the script. `caller` is the command that has started that
    shell. It is None for the batch shell.
    """

    def __init__(
        self, source: ScriptText, python: PythonFiles, scope: ShellScope, caller: Launch | None = None
    ) -> None:
        self.source = source
        self.launches: list[Launch] = []
        self.findings: list[Finding] = []
        self.commands: list[ShellCommand] = []
        """All commands of this script in order, except for those in a substitution such as `$(...)`."""
        self.comments: list[tuple[int, int]] = []
        self.stops_or_requeues_itself = False
        """Whether the script has its own way to stop or come back, such as a trap."""
        self._python = python
        self._files = python.files
        self._scope = scope
        self._caller = caller
        self._depth = 0
        """How many scripts lie between the batch script and this one."""
        self._launch_offsets: list[int] = []
        self._truncated_files: list[_TruncatedFile] = []

    def read(self, *, is_certain: bool = True) -> ScriptReader:
        """Read the script, and return this reader. `is_certain` says whether the script runs exactly once."""
        text = self.source.text
        self._scope.count_text(len(text))
        shebang = _SHEBANG.match(text)
        if shebang and shebang["interpreter"] not in programs.SHELLS:
            self._report_not_followed(
                0, f"This is a script for {shebang['interpreter']}, and not for bash or sh."
            )
            return self
        script = shell.parse(text, is_certain=is_certain)
        if script.error_at is not None:
            self._report_not_followed(
                script.error_at, "There is a syntax error here, or a rare form of syntax."
            )
        self.comments = script.comments
        self._scope.uncertain |= script.uncertain_variables
        for node, place in script.statements:
            try:
                self._read_statement(node, place)
            except NotFollowed as reason:
                self._report_not_followed(node.start_byte, str(reason))
        self._report_truncated_logs()
        return self

    def _report_not_followed(self, offset: int, why: str) -> None:
        """Add the warning for a line that we cannot judge. `why` is a whole sentence."""
        message = f"{why} So the doctor has not followed this line. {_RECIPE}"
        self.findings.append(Finding("warning", "not-followed", message, self.source.line(offset)))

    def _words(self, nodes: list[Node]) -> list[Word]:
        return self._scope.words(nodes, self.source.text)

    # Statements of all kinds.

    def _read_statement(self, node: Node, place: Place) -> None:
        """Take in an assignment, a redirection, a function definition or a command."""
        if node.type == "variable_assignment":
            self._set_variables(self._words([node]), place, exports=False)
        elif node.type == "file_redirect":
            self._read_redirection(node, place)
        elif node.type == "function_definition":
            name = self._words(node.named_children[:1])[0].text
            if programs.is_program(name):
                raise NotFollowed(f"This function takes the place of the program {name}.")
            self._scope.functions.add(name)
        else:
            assignments, words = self._split_off_assignments(node)
            if not words:
                self._set_variables(assignments, place, exports=False)
            elif words[0].text not in self._scope.functions:  # We read a function where it is defined.
                self._read_command(words, assignments, place)

    def _split_off_assignments(self, command: Node) -> tuple[list[Word], list[Word]]:
        """Return the assignments at the start of a command, as in `A=1 python`, and then its other words."""
        parts = [child for child in command.children if not child.type.endswith("_redirect")]
        words = self._words(parts)
        offsets = {part.start_byte for part in parts if part.type == "variable_assignment"}
        assignments = list(itertools.takewhile(lambda word: word.start in offsets, words))
        return assignments, words[len(assignments) :]

    def _read_command(self, words: list[Word], assignments: list[Word], place: Place) -> None:
        """Take in one command. We handle a few built-ins here, and any unknown program may train."""
        written = [word.text for word in words]
        if (
            written[0] == "time" and len(written) > 1
        ):  # This is a keyword of the shell, and starts no process.
            words = words[1:]
        command = ShellCommand(written, words[0].start, place)
        if not place.is_in_substitution:
            self.commands.append(command)

        name, *arguments = (word.text for word in words)
        if name in programs.DECLARE:
            self._set_variables(words[1:], place, exports=name == "export")
        elif name in programs.SET_VARIABLES:
            self._scope.uncertain.update(arguments)
        elif name in ("cd", "pushd", "popd"):
            self._change_folder(name, arguments, place)
        elif name in ("source", ".") and arguments:
            self._read_sourced_file(arguments[0], command)
        elif name == "tee" and _tee_truncates(arguments):
            fix = TextChange(words[0].end, words[0].end, " -a")
            self._truncated_files.append(_TruncatedFile(arguments[-1], place.span, fix))
        elif not programs.is_harmless([name, *arguments]):
            self._read_possible_launch(words, assignments, command)

    # Variables and the working folder.

    def _set_variables(self, words: list[Word], place: Place, *, exports: bool) -> None:
        """Take in plain assignments, or the arguments of a command such as `export` or `declare`."""
        scope = self._scope
        for word in words:
            if re.fullmatch("-[aAgirx]+", word.text):
                if "x" in word.text:  # `declare -x` is the same as `export`.
                    exports = True
                continue
            declaration = _DECLARATION.fullmatch(word.text)
            if not declaration:
                raise NotFollowed(f"The doctor cannot tell which variables {word.text} sets.")
            name, operator, value = declaration.groups()
            if exports:
                scope.exported.add(name)
            if not operator:
                continue
            scope.values[name] = value
            is_plain = operator == "=" and not value.startswith("(")  # We follow neither arrays nor `+=`.
            if not is_plain or not place.is_certain:
                scope.uncertain.add(name)
            if name in scope.uncertain and _CHANGES_THE_STOP.search(value):
                raise NotFollowed(f"The value of {name} is not certain, and may change how training stops.")

    def _change_folder(self, name: str, arguments: list[str], place: Place) -> None:
        """Take in a `cd`, `pushd` or `popd`."""
        if place.is_in_substitution:  # It changes only the folder of that subshell.
            return
        folder = os.path.expanduser(arguments[-1] if arguments else "~")
        goes_back = name == "popd" or folder == "-"
        if goes_back or not place.is_certain:
            self._scope.values["PWD"] = "$PWD"  # From here on the folder is unknown.
        else:
            self._scope.values["PWD"] = os.path.join(self._scope.value("PWD"), folder)

    # Log files that a restart would empty.

    def _read_redirection(self, node: Node, place: Place) -> None:
        """Note a redirection that empties its file. We check later whether a training writes to it."""
        operator = next(child for child in node.children if not child.is_named)
        targets = self._words(node.children_by_field_name("destination"))
        if len(targets) > 1:
            raise NotFollowed("This command goes on after a redirection.")
        if targets and operator.type in (">", "&>", ">|"):
            name = targets[0].text
            self._files.written.add(os.path.basename(name))
            appending_operator = operator.type.rstrip("|") + ">"
            fix = TextChange(operator.start_byte, operator.end_byte, appending_operator)
            self._truncated_files.append(_TruncatedFile(name, place.span, fix))

    def _report_truncated_logs(self) -> None:
        """Report the truncated files that take the output of a training."""
        for name, (start, end), fix in self._truncated_files:
            launches_before_start = bisect.bisect_left(self._launch_offsets, start)
            launches_before_end = bisect.bisect_left(self._launch_offsets, end)
            if launches_before_start >= launches_before_end:  # No training writes to this file.
                continue
            # In `> >(tee log)`, it is the `tee` that writes the file, and that gets a finding of its own.
            if name.startswith(("/dev/", "$(tee.")) or NEW_EACH_START.search(name):
                continue
            message = f"Each restart empties {name}. Append to it, with `>>` or `tee -a`."
            self.findings.append(
                Finding("error", "logs-truncated", message, self.source.line(fix.start), (fix,))
            )

    # Commands that may start training.

    def _read_possible_launch(
        self, words: list[Word], assignments: list[Word], command: ShellCommand
    ) -> None:
        """Take in a command that is not harmless, and add the trainings that it starts to `launches`."""
        outer = self._caller or Launch(command)
        words, launch = unwrap(words, replace(outer, env=self._environment_of_command(assignments)))
        launches = self._launches_of_program(words, launch, command)
        if not launches:
            return
        if command.place.why_not_followed:
            raise NotFollowed(f"Training starts {command.place.why_not_followed}.")
        if self._caller and command.place.in_background:  # We look for a `wait` only in the batch script.
            raise NotFollowed("Training starts in the background.")
        self.launches += launches
        self._launch_offsets.append(command.start)

    def _environment_of_command(self, assignments: list[Word]) -> dict[str, str]:
        """Return the variables that matter to us and that a command with these assignments gets."""
        scope = self._scope
        env = {name: scope.value(name) for name in RELEVANT_VARIABLES if name in scope.exported}
        # Slurm may have exported these already, so they count even if the script does not export them.
        env |= {name: scope.value(name) for name in DEVICE_VARIABLES if name in scope.values}
        for assignment in assignments:
            name, _, value = assignment.text.partition("=")
            env[name] = value
        return env

    def _launches_of_program(self, words: list[Word], launch: Launch, command: ShellCommand) -> list[Launch]:
        """Return the trainings that the innermost program of a command starts."""
        texts = [word.text for word in words]
        if not words or programs.is_harmless(texts):
            return []
        name = programs.name_of(texts[0])
        if name in programs.STOP_OR_REQUEUE:
            self.stops_or_requeues_itself = True
            raise NotFollowed(f"With `{name}`, the script may stop training or bring the job back by itself.")
        if name in programs.SHELLS or name.endswith(".sh"):
            return self._launches_of_shell(texts, launch.with_layer("wrapper", words[0]), command)

        target = programs.python_target(texts)
        is_python = programs.PYTHON.fullmatch(name) or name.endswith(".py")
        if is_python or name in programs.LAUNCHERS:
            if not target:
                raise NotFollowed("The doctor cannot tell which Python file runs here.")
        elif not (launch.has_auto and programs.is_plain_program(texts)):
            # With --auto, the user has told us that an unknown program such as `trl` trains.
            raise NotFollowed(f"The doctor cannot tell whether {texts[0]} trains, or what it starts.")
        return self._launches_of_python(words[0], target, launch, command)

    def _launches_of_python(
        self, program: Word, target: list[str], launch: Launch, command: ShellCommand
    ) -> list[Launch]:
        """Return the launch for Python or a launcher that runs `target`, or none if that does not train."""
        kind: LayerKind = "python"
        if programs.name_of(program.text) in programs.LAUNCHERS:
            kind = "launcher"
        module = " ".join(target[:2]).removeprefix("-m ")
        if module in programs.LAUNCHER_MODULES:  # This is a form such as `python -m torch.distributed.run`.
            kind = "launcher"
            target = programs.python_target(target[2:])
        launch = launch.with_layer(kind, program)
        code = self._python.read(target, _folder_of(launch))
        uses_preempt = code.has_guard or launch.has("supervisor")
        if not uses_preempt and programs.NOT_TRAINING.match(programs.name_of(code.name)):
            message = f"{code.name} does not look like training. After a stop it runs again from its start."
            self.findings.append(Finding("note", "no-guard", message, self.source.line(command.start)))
            return []
        return [replace(launch, arguments=tuple(target), code=code)]

    # Other scripts that this one calls.

    def _launches_of_shell(self, words: list[str], launch: Launch, command: ShellCommand) -> list[Launch]:
        """Return the trainings that a command such as `bash go.sh`, `./go.sh` or `bash -c TEXT` starts."""
        arguments = words[1:]
        if words[0].endswith(".sh"):  # `./go.sh` is read like `bash ./go.sh`.
            arguments = words
        flags = list(itertools.takewhile(_SHELL_FLAG.fullmatch, arguments))
        if len(flags) == len(arguments) or "-s" in flags:
            raise NotFollowed("This shell reads its commands from its input.")
        argument = arguments[len(flags)]
        if any(re.fullmatch(r"-[a-z]*c[a-z]*", flag) for flag in flags):
            name = "the text after -c"
            # The outer shell has already run these commands. The inner one sees only an unknown value.
            text = COMMAND_OUTPUT.sub("${SUBSTITUTED}", argument)
        else:
            name = argument
            text = self._text_of_file(name, _folder_of(launch))
        inner = ScriptReader(ScriptText(text), self._python, self._scope.for_child_shell(launch.env), launch)
        # A new shell has its own variables. They are certain inside it, even if the shell starts in a branch.
        self._read_inner_script(name, inner, command, is_certain=True)
        return inner.launches

    def _read_sourced_file(self, name: str, command: ShellCommand) -> None:
        """Read a file for `source`. It runs in our own shell, so it shares our variables and folder."""
        folder = self._scope.value("PWD")
        if programs.ENVIRONMENT_FILE.search(name):
            # We trust such a file, and only look for the two things that would surely matter.
            file = self._files.find(name, folder)
            if file and re.search(r"(?m)^[ \t]*(trap\b|(export )?PREEMPT_)", file.text):
                raise NotFollowed(f"The file {name} sets a trap or an option of preempt.")
            return
        inner = ScriptReader(ScriptText(self._text_of_file(name, folder)), self._python, self._scope)
        self._read_inner_script(name, inner, command, is_certain=command.place.is_certain)
        if inner.launches:
            raise NotFollowed("Training starts in a sourced file.")
        if any(each.words[0] == "exec" for each in inner.commands):
            raise NotFollowed(f"The file {name} calls exec.")

    def _text_of_file(self, name: str, folder: str) -> str:
        """Return the text of a script that this one calls. Raise `NotFollowed` if we cannot read it."""
        file = self._files.find(name, folder)
        if not file:
            raise NotFollowed(f"The file {name} cannot be read from here.")
        return file.text

    def _read_inner_script(
        self, name: str, inner: ScriptReader, command: ShellCommand, *, is_certain: bool
    ) -> None:
        """Have `inner` read its script, and report its findings at the line of our `command`."""
        if self._depth == _MAX_DEPTH:
            raise NotFollowed("The scripts call one another too deeply.")
        inner._depth = self._depth + 1
        inner.read(is_certain=is_certain)
        if inner.stops_or_requeues_itself:
            self.stops_or_requeues_itself = True
        line = self.source.line(command.start)
        for finding in inner.findings:
            # The finding's changes are left out, since their offsets are in the other file.
            message = f"In {name}, line {finding.line}: {finding.message}"
            self.findings.append(Finding(finding.severity, finding.code, message, line))


def _tee_truncates(arguments: list[str]) -> bool:
    """Return whether `tee` with these arguments empties a file. It does unless it is told to append."""
    if not arguments:
        return False
    return not _APPEND_FLAG_OF_TEE.search(" ".join(arguments))


def _folder_of(launch: Launch) -> str:
    """Return the folder in which the launch's innermost program runs, or "$PWD" if we do not know it."""
    return launch.env.get("PWD", "$PWD")
