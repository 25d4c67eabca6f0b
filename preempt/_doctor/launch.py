"""Finds the lines of a script that start training, and the processes between Slurm and Python on each.

A command is read from left to right. Each program that we know to start another one (srun, a shell, a
container, `preempt run`) adds a `Layer`, and reading goes on with the command that it starts. Shell scripts
that are called are read too. Every command gives a `Launch`, and `find` keeps those that look most like
training.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from preempt._doctor import shell
from preempt._doctor.directives import Option, exports, take_option
from preempt._doctor.shell import Command, Program, Word

Kind = Literal["srun", "run", "python", "launcher", "parent", "container", "opaque", "program"]
"""`run` is `preempt run`. A `parent`, such as a shell, stays alive above its command and forwards nothing."""

_PYTHON = re.compile(r"python[\d.]*|.*\.py|\$\{?PY\w*\}?")
_LAUNCHERS = ("torchrun", "accelerate", "deepspeed", "fabric")
_LAUNCHER_MODULES = ("torch.distributed.run", "torch.distributed.launch", "accelerate.commands.launch")
_SHELLS = ("bash", "sh", "zsh", "dash", "ksh")
_CONTAINERS = ("apptainer", "singularity", "shifter", "enroot", "podman", "podman-hpc", "docker", "ch-run")
_MPI = ("mpirun", "mpiexec", "horovodrun")
_PARENTS = ("time", "timeout", "conda", "mamba", "micromamba")
# These exec their command, or pass signals on to it.
_TRANSPARENT = ("env", "nohup", "nice", "stdbuf", "numactl", "taskset", "command", "uv", "poetry", "pixi")
_KNOWN = ("srun", "preempt", *_LAUNCHERS, *_SHELLS, *_CONTAINERS, *_MPI, *_PARENTS, *_TRANSPARENT)
_NOT_TRAINING = re.compile(
    r"^(run_)?(eval|test|prep|download|convert|export|plot|infer|predict|tensorboard)|tokeniz|collect_env"
)
_ENVIRONMENT_OPTIONS = ("--python", "--name", "--prefix")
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

    def under(self, kind: Kind, name: str) -> Launch:
        return dataclasses.replace(self, layers=(*self.layers, Layer(kind, name)))

    def options(self) -> dict[str, str]:
        """The `Config` options that the line sets. Only `dir` may hold a variable that we cannot expand."""
        pairs = [
            (name.removeprefix("PREEMPT_").lower(), value)
            for name, value in self.env.items()
            if name.startswith("PREEMPT_") and value.strip()
        ]
        pairs += re.findall(r"--(signal|dir)[=\0]([^\0]+)", "\0".join(self.run_options))
        for argument in self.arguments:
            pairs += re.findall(r"^\+*preempt\.(\w+)=(?!null$)([^,]*)$", argument)
        return {name: value for name, value in dict(pairs).items() if name == "dir" or "$" not in value}


def find(program: Program, folders: list[Path]) -> list[Launch]:
    """The likeliest training lines. Scripts that they call are looked for in `folders`."""
    launches = list(_LaunchParser(folders).script(program, None, "the batch shell", 0))
    best = max(map(_likelihood, launches), default=0)
    return [launch for launch in launches if _likelihood(launch) == best > 0]


def _likelihood(launch: Launch) -> int:
    """How much a line looks like training, from 0 to 9. Scripts also use Python and srun for other work."""
    if launch.has("run"):
        return 9
    if not (launch.has("python") or launch.has("launcher")):
        return int(launch.has("srun") or launch.has("container"))
    scripts = [word for word in launch.arguments if word.endswith(".py")] or launch.arguments[:1]
    if scripts and _NOT_TRAINING.search(_name(scripts[0])):
        return 2
    if launch.has("launcher"):
        return 9
    named = any(re.match(r"(pre)?train|fine.?tune", _name(word)) for word in launch.arguments[:1])
    return 3 + 2 * launch.has("srun") + 3 * named


def _name(word: str) -> str:
    return word.rpartition("/")[2]


def _is_program(word: str) -> bool:
    name = _name(word)
    return "=" not in word and (name in _KNOWN or name.endswith(".sh") or bool(_PYTHON.fullmatch(name)))


@dataclasses.dataclass
class _LaunchParser:
    folders: list[Path]
    _files_left: int = 50

    def script(
        self, program: Program, outer: Launch | None, name: str, depth: int, inline: bool = False
    ) -> Iterator[Launch]:
        traps: frozenset[str] = frozenset()
        commands = program.commands
        for index, command in enumerate(commands):
            words = [word.text for word in command.words]
            if words[0] == "trap":
                traps |= {word.upper().removeprefix("SIG") for word in words[2:]}
            launch = outer or Launch(command)
            launch = dataclasses.replace(launch, env=launch.env | command.env)
            last = next((later for later in commands[index:] if later.then not in ("|", "|&")), command)
            forked = last is not command or last.then == "&"
            # bash runs the last command of a `-c` string in its own place.
            implicit_exec = inline and command is commands[-1] and not (traps or command.redirects)
            if forked or not (words[0] == "exec" or implicit_exec):
                parent = Layer("parent", name, traps, background=last.then == "&")
                launch = dataclasses.replace(launch, layers=(*launch.layers, parent))
            yield from self._command(command.words[words[0] == "exec" :], launch, depth)

    def _command(self, words: list[Word], launch: Launch, depth: int) -> Iterator[Launch]:
        while words:
            first, *words = words
            name, texts = _name(first.text), [word.text for word in words]
            if name == "srun":
                launch = self._srun(first, words, launch, depth)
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
                if name not in _TRANSPARENT:
                    kind = "container" if name in _CONTAINERS else "opaque" if name in _MPI else "parent"
                    launch = launch.under(kind, name)
                end = _first_program(words)
                given = (text.split("=", 1) for text in texts[:end] if re.match(r"\w+=", text))
                launch, words = dataclasses.replace(launch, env=launch.env | dict(given)), words[end:]
            else:
                launch = launch.under("opaque" if "$" in name else "program", first.text)
                yield dataclasses.replace(launch, arguments=tuple(texts))
                return
        yield launch.under("program", "the command")

    def _srun(self, srun: Word, words: list[Word], launch: Launch, depth: int) -> Launch:
        """Takes srun's options off `words`."""
        options = []
        end = srun.end
        while words and (words[0].text.startswith("-") or _unknown_options(words)):
            end = words[0].end
            if words[0].text == "--":
                del words[0]
                break
            options.append(take_option(words, lambda word: not _is_program(word)))
            end = options[-1].end
        start = words[0].start if words and not depth and words[0].start >= end else None
        launch = dataclasses.replace(launch.under("srun", "srun"), srun_options=(*options,), task_start=start)
        for option in options:
            if option.name == "export":
                launch = dataclasses.replace(launch, env=launch.env | exports(option.value))
        if any(option.name in ("container", "container-image", "container-name") for option in options):
            container = Layer("container", "srun's container", from_srun_option=True)
            return dataclasses.replace(launch, layers=(*launch.layers, container))
        return launch

    def _shell(self, first: str, words: list[str], launch: Launch, depth: int) -> Iterator[Launch]:
        name = _name(first)
        flag = next((at for at, word in enumerate(words[:-1]) if re.fullmatch(r"-[a-z]*c[a-z]*", word)), None)
        inline = name == "eval" or (name in _SHELLS and flag is not None)
        if inline:
            text: str | None = " ".join(words) if name == "eval" else words[(flag or 0) + 1]
        else:
            name = first if name.endswith(".sh") else next((w for w in words if w[:1] != "-"), name)
            text = self._read(name)
        if text is None or depth >= _MAX_DEPTH:
            yield launch.under("opaque", name)
            return
        if not inline:
            given = " ".join(words if name == first or name not in words else words[words.index(name) + 1 :])
            text = re.sub(r'"?\$(@|\{@\})"?', lambda _: given, text)
        program = shell.parse(text, launch.env)
        found = list(self.script(program, launch, name, depth + 1, inline and name not in ("sh", "dash")))
        yield from found or [launch.under("opaque", name)]

    def _read(self, name: str) -> str | None:
        self._files_left -= 1
        for path in (folder / name for folder in self.folders):
            try:
                if self._files_left > 0 and path.is_file() and path.stat().st_size < 1 << 20:
                    return path.read_text(errors="replace")
            except OSError:
                continue
        return None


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
