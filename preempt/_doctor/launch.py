"""Finds the lines of a script that start training, and the processes between Slurm and Python on each.

A command is read from left to right. Each program that we know to start another one (srun, a shell, a
container, `preempt run`) adds a `Layer`, and reading goes on with the command that it starts. Shell scripts
that are called are read too, and any other program is `opaque`. Every command gives a `Launch`, and `find`
keeps those that look most like training.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator
from typing import Any, Literal

from preempt._doctor import shell, syntax
from preempt._doctor.directives import Option, exports, take_option
from preempt._doctor.shell import Command, Program, Word, signal_name
from preempt._doctor.source import Files
from preempt.launch.srun import is_out_of_reach, program_starts

Kind = Literal["srun", "run", "python", "launcher", "parent", "timeout", "container", "opaque"]
"""`run` is `preempt run`. A `parent`, such as a shell, stays alive above its command and forwards nothing."""

_PYTHON = re.compile(r"python[\d.]*|.*\.py|\$\{?PY\w*\}?")
_LAUNCHERS = ("torchrun", "accelerate", "deepspeed", "fabric")
_LAUNCHER_MODULES = ("torch.distributed.run", "torch.distributed.launch", "accelerate.commands.launch")
_SHELLS = ("bash", "sh", "zsh", "dash", "ksh")
_CONTAINERS = ("apptainer", "singularity", "shifter", "enroot", "podman", "podman-hpc", "docker", "ch-run")
_MPI = ("mpirun", "mpiexec", "horovodrun", "pixi")
_NEW_LOGIN = ("ssh", "pdsh", "sudo", "su")
_PARENTS = ("time", "conda", "mamba", "micromamba")
# These exec their command, or pass signals on to it.
_TRANSPARENT = ("env", "nohup", "nice", "stdbuf", "numactl", "taskset", "command", "uv", "poetry")
_KNOWN = ("srun", "preempt", "timeout", *_LAUNCHERS, *_SHELLS, *_CONTAINERS, *_MPI, *_PARENTS, *_TRANSPARENT)
_NOT_TRAINING = re.compile(
    r"^(run_)?(eval|test|prep|download|convert|export|plot|infer|predict|tensorboard)|tokeniz|collect_env"
)
_ENVIRONMENT_OPTIONS = ("--python", "--name", "--prefix")
_CLEAN_ENVIRONMENT = re.compile(r"--cleanenv|--contain(all)?|-[ecC]|--clearenv")
BATCH_SHELL = "the batch shell"
REQUEUES = re.compile(r"\bscontrol\s+(-\S+\s+)*requeue\b")
SUBMITS = re.compile(rf"\bsbatch\s|{REQUEUES.pattern}")
_MAX_DEPTH = 4


@dataclasses.dataclass(frozen=True)
class Layer:
    kind: Kind
    name: str
    traps: frozenset[str] = frozenset()
    """The signals that this shell traps."""
    background: bool = False
    from_srun_option: bool = False
    """For a container: srun enters it, so no command of the line runs outside it."""
    isolates: bool = False
    """It passes on neither the environment nor, for certain, signals."""
    submits: bool = False
    """For a script below the batch script: it calls sbatch or requeues the job."""
    sends: str | None = None
    after_s: float | None = None
    keeps_code: bool = False
    """For `timeout`: its signal, its duration if that is known, and `--preserve-status`."""
    span: tuple[int, int] | None = None
    """For `timeout` in the batch script itself: its offset there, and that of its command."""


@dataclasses.dataclass(frozen=True)
class Launch:
    command: Command
    """The batch script's own command."""
    layers: tuple[Layer, ...] = ()
    """The outermost first. That is the batch shell, unless the line begins with `exec`."""
    env: dict[str, str] = dataclasses.field(default_factory=dict)
    arguments: tuple[str, ...] = ()
    """The arguments of the innermost program."""
    run_options: tuple[str, ...] = ()
    srun_options: tuple[Option, ...] = ()
    task_start: int | None = None
    """The offset in the script of the command that srun starts. None if no edit can be put before it."""

    @property
    def start(self) -> int:
        return self.command.words[0].start

    def has(self, kind: Kind) -> bool:
        return any(layer.kind == kind for layer in self.layers)

    def first(self, kind: Kind) -> Layer | None:
        return next((layer for layer in self.layers if layer.kind == kind), None)

    def is_above(self, upper: Kind, lower: Kind) -> bool:
        kinds = [layer.kind for layer in self.layers]
        return lower in kinds and upper in kinds[: kinds.index(lower)]

    @property
    def replaces_shell(self) -> bool:
        return not self.layers or self.layers[0].name != BATCH_SHELL

    def under(self, kind: Kind, name: str, **details: Any) -> Launch:
        return dataclasses.replace(self, layers=(*self.layers, Layer(kind, name, **details)))

    def options(self) -> dict[str, str]:
        """The `Config` options that the line sets. A value may hold a variable that we cannot expand."""
        pairs = [
            (name.removeprefix("PREEMPT_").lower(), value)
            for name, value in self.env.items()
            if name.startswith("PREEMPT_") and value.strip()
        ]
        flags = re.findall(r"--(signal|dir|lead-s)[=\0]([^\0]+)", "\0".join(self.run_options))
        pairs += [(name.replace("-", "_"), value) for name, value in flags]
        pairs += [("chain", "true")] * ("--chain" in self.run_options)
        for argument in self.arguments:
            pairs += re.findall(r"^\+*preempt\.(\w+)=(?!null$)([^,]*)$", argument)
        return dict(pairs)


def find(program: Program, files: Files) -> list[Launch]:
    """The likeliest training lines."""
    launches = list(_LaunchParser(files).script(program, None, BATCH_SHELL, 0))
    best = max((_likelihood(launch, files) for launch in launches), default=0)
    return [launch for launch in launches if _likelihood(launch, files) == best > 0]


def _likelihood(launch: Launch, files: Files) -> int:
    """How much a line looks like training, from 0 to 5. Scripts also use Python and srun for other work."""
    if not (launch.has("python") or launch.has("launcher") or launch.has("run")):
        return int(launch.has("srun") or launch.has("container"))
    scripts = [word for word in launch.arguments if word.endswith(".py")] or launch.arguments
    script = scripts[0] if scripts else ""
    if re.search(r"\b(Guard|PreemptCallback)\(", files.read(script) or ""):
        return 5
    if _NOT_TRAINING.search(_name(script)):
        return 2
    if launch.has("launcher") or launch.has("run") or re.match(r"(pre)?train|fine.?tune", _name(script)):
        return 5
    return 3 + launch.has("srun")


def _name(word: str) -> str:
    return word.rpartition("/")[2]


def _is_program(word: str) -> bool:
    name = _name(word)
    return "=" not in word and (name in _KNOWN or name.endswith(".sh") or bool(_PYTHON.fullmatch(name)))


@dataclasses.dataclass
class _LaunchParser:
    files: Files
    _scripts_left: int = 50

    def script(
        self, program: Program, outer: Launch | None, name: str, depth: int, inline: bool = False
    ) -> Iterator[Launch]:
        traps: frozenset[str] = frozenset()
        commands = program.commands
        submits = depth > 0 and any(SUBMITS.search(" ".join(w.text for w in one.words)) for one in commands)
        in_place = _last_command(program) if inline else None
        for index, command in enumerate(commands):
            words = [word.text for word in command.words]
            if words[0] == "trap":
                named = {signal_name(word) for word in words[2:]}
                traps = traps - named if words[1:2] == ["-"] else traps | named
            launch = outer or Launch(command)
            launch = dataclasses.replace(launch, env=launch.env | command.env)
            last = next((later for later in commands[index:] if later.then not in ("|", "|&")), command)
            forked = last is not command or last.then == "&"
            implicit_exec = command is in_place and not (traps or command.redirects)
            if forked or not (words[0] == "exec" or implicit_exec):
                launch = launch.under(
                    "parent", name, traps=traps, background=last.then == "&", submits=submits
                )
            yield from self._command(command.words[words[0] == "exec" :], launch, depth)

    def _command(self, words: list[Word], launch: Launch, depth: int) -> Iterator[Launch]:
        while words:
            first, *words = words
            name, texts = _name(first.text), [word.text for word in words]
            if depth > 2 * _MAX_DEPTH:
                break
            if name == "srun":
                launch = self._srun(first, words, launch, depth)
            elif name == "timeout":
                launch = _timeout(first, words, launch, depth)
            elif name in _SHELLS or name.endswith(".sh") or name == "eval":
                yield from self._shell(first.text, texts, launch, depth)
                return
            elif name == "preempt" and texts[:1] == ["run"]:
                end = texts.index("--") + 1 if "--" in texts else _first_program(words)
                launch = dataclasses.replace(launch.under("run", "preempt run"), run_options=(*texts[1:end],))
                words = words[end:]
            elif _PYTHON.fullmatch(name):
                target = [first.text] if name.endswith(".py") else _python_target(texts)
                if target[:2] == ["-m", "preempt"]:
                    words = words[texts.index("preempt") :]
                elif target and target[0] != "-c" and target[:2] not in (["-m", "pip"], ["-m", "venv"]):
                    target = target[target[0] == "-m" :] + texts * name.endswith(".py")
                    kind: Kind = "launcher" if target and target[0] in _LAUNCHER_MODULES else "python"
                    launch = launch.under(kind, target[0] if kind == "launcher" else name)
                    yield dataclasses.replace(launch, arguments=tuple(target))
                    return
                else:
                    return
            elif name in _LAUNCHERS and (name != "accelerate" or texts[:1] == ["launch"]):
                yield dataclasses.replace(launch.under("launcher", name), arguments=tuple(texts))
                return
            elif name in (*_CONTAINERS, *_MPI, *_PARENTS, *_TRANSPARENT):
                if name in ("conda", "mamba", "micromamba", "uv", "poetry", "pixi") and "run" not in texts:
                    return
                end = _first_program(words)
                if name in _CONTAINERS:
                    clean = any(map(_CLEAN_ENVIRONMENT.fullmatch, texts[:end]))
                    launch = launch.under("container", name, isolates=clean or name in ("docker", "podman"))
                elif name not in _TRANSPARENT:
                    launch = launch.under("opaque" if name in _MPI else "parent", name)
                elif name == "env" and {"-i", "-", "--ignore-environment"} & {*texts[:end]}:
                    launch = launch.under("opaque", "env -i", isolates=True)
                elif name == "env":
                    unset = re.findall(r"(?:-u|--unset)[ =](\w+)", " ".join(texts[:end]))
                    launch = dataclasses.replace(launch, env=launch.env | dict.fromkeys(unset, ""))
                given = (text.split("=", 1) for text in texts[:end] if re.match(r"\w+=", text))
                launch, words = dataclasses.replace(launch, env=launch.env | dict(given)), words[end:]
            else:
                yield from self._other(first.text, words, launch, depth)
                return
        yield launch.under("opaque", "the command")

    def _other(self, program: str, words: list[Word], launch: Launch, depth: int) -> Iterator[Launch]:
        """A program that we do not know by name. Its first line may tell what it is."""
        texts, inner = [word.text for word in words], _first_program(words)
        is_started = "/" in program or any(layer.kind != "parent" for layer in launch.layers)
        interpreter = self.files.interpreter(program) if is_started else ""
        if interpreter in _SHELLS:
            yield from self._shell("bash", [program, *texts], launch, depth)
        elif words[inner:] and program not in shell.INERT and not texts[inner].endswith((".py", ".sh")):
            # A wrapper. What it starts still tells whether this is training, and with which options.
            wrapped = launch.under("opaque", program, isolates=_name(program) in _NEW_LOGIN)
            yield from self._command(words[inner:], wrapped, depth + 1)
        elif _PYTHON.fullmatch(interpreter):
            yield dataclasses.replace(launch.under("python", _name(program)), arguments=(program, *texts))
        else:
            yield dataclasses.replace(launch.under("opaque", program), arguments=tuple(texts))

    def _srun(self, srun: Word, words: list[Word], launch: Launch, depth: int) -> Launch:
        """Takes srun's options off `words`."""
        options, texts = [], [word.text for word in words]
        end = srun.end
        while words and (words[0].text.startswith("-") or _unknown_options(words)):
            end = words[0].end
            if words[0].text == "--":
                del words[0]
                break
            options.append(take_option(words, lambda word: not _is_program(word)))
            end = options[-1].end
        start = words[0].start if words and not depth and words[0].start >= end else None
        supervised = bool(launch.layers) and launch.layers[-1].kind == "run"
        launch = dataclasses.replace(launch.under("srun", "srun"), srun_options=(*options,), task_start=start)
        reachable = not any(map(is_out_of_reach, texts[: len(texts) - len(words)]))
        if supervised and reachable and len(program_starts(texts)) == 1:
            launch = launch.under("run", "preempt run")
        if any(option.name == "multi-prog" for option in options):
            launch = dataclasses.replace(launch.under("opaque", "--multi-prog"), task_start=None)
        for option in options:
            if option.name == "export":
                launch = dataclasses.replace(launch, env=launch.env | exports(option.value))
        if any(option.name in ("container", "container-image", "container-name") for option in options):
            return launch.under("container", "srun's container", from_srun_option=True)
        return launch

    def _shell(self, first: str, words: list[str], launch: Launch, depth: int) -> Iterator[Launch]:
        name = _name(first)
        flag = next((at for at, word in enumerate(words[:-1]) if re.fullmatch(r"-[a-z]*c[a-z]*", word)), None)
        inline = name == "eval" or (name in _SHELLS and flag is not None)
        if inline:
            text: str | None = " ".join(words) if name == "eval" else words[(flag or 0) + 1]
        else:
            name = first if name.endswith(".sh") else next((w for w in words if w[:1] != "-"), name)
            self._scripts_left -= 1
            text = self.files.read(name) if self._scripts_left > 0 else None
        if text is None or depth >= _MAX_DEPTH:
            yield launch.under("opaque", name)
            return
        if not inline:
            given = " ".join(words if name == first or name not in words else words[words.index(name) + 1 :])
            text = re.sub(r'"?\$(@|\{@\})"?', lambda _: given, text)
        program = shell.parse(text, launch.env)
        # After a blank line at the end, bash does not know that the command was its last.
        inline = inline and name not in ("sh", "dash") and (name == "eval" or not re.search(r"\n\s+$", text))
        found = list(self.script(program, launch, name, depth + 1, inline))
        yield from found or [launch.under("opaque", name)]


def _last_command(program: Program) -> Command | None:
    """The command of a `-c` string that bash runs in its own place, if there is one."""
    parts = syntax.tree(program).children
    if len(parts) == 1 and parts[0].children and parts[0].children[-1].kind in ("and", "or"):
        parts = parts[0].children[-1].children
    return parts[-1].command if parts and "time" not in program.tokens else None


def _timeout(first: Word, words: list[Word], launch: Launch, depth: int) -> Launch:
    """Takes timeout's options and its duration off `words`."""
    options = ""
    while words and words[0].text.startswith("-"):
        count = 2 if words[0].text in ("-s", "--signal", "-k", "--kill-after") else 1
        options += "".join(f" {word.text}" for word in words[:count])
        del words[:count]
    duration = words.pop(0) if words else first
    signal = re.search(r" (?:-s ?|--signal[ =])(\S+)", options)
    is_written_here = (
        not depth and bool(words) and first.end <= duration.start and duration.end <= words[0].start
    )
    return launch.under(
        "timeout",
        "timeout",
        sends=signal_name(signal[1]) if signal else "TERM",
        after_s=shell.seconds(duration.text),
        keeps_code="--preserve-status" in options,
        span=(first.start, words[0].start) if is_written_here else None,
    )


def _unknown_options(words: list[Word]) -> bool:
    """Whether srun's next word is a variable that holds more options, as a known program follows it."""
    return words[0].text.startswith("$") and _first_program(words) not in (0, len(words))


def _first_program(words: list[Word]) -> int:
    found = (at for at, word in enumerate(words) if _is_program(word.text))
    return next((at for at in found if not at or words[at - 1].text not in _ENVIRONMENT_OPTIONS), len(words))


def _python_target(words: list[str]) -> list[str]:
    """Python's arguments from its script, `-m` or `-c` on."""
    while words and words[0].startswith("-") and words[0] not in ("-m", "-c"):
        if re.fullmatch(r"-\w+[mc]", words[0]):
            return [f"-{words[0][-1]}", *words[1:]]
        words = words[2 if words[0] in ("-W", "-X") else 1 :]
    return words
