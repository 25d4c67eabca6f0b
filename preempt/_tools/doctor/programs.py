"""The programs and files that the doctor knows by name, and what it concludes from those names."""

from __future__ import annotations

import re

PYTHON = re.compile(r"python[\d.]*")
LAUNCHERS = ("torchrun", "accelerate", "deepspeed", "fabric")
"""These start the ranks of a training, and stay alive above them."""
LAUNCHER_MODULES = ("torch.distributed.run", "torch.distributed.launch", "accelerate.commands.launch")
SHELLS = ("bash", "sh", "dash")
CONTAINERS = ("apptainer", "singularity", "shifter", "enroot", "podman-hpc", "ch-run")
WRAPPERS = ("env", "nohup", "nice", "stdbuf", "numactl", "taskset", "time", *CONTAINERS)
"""These start the command that follows their own options."""
PACKAGE_MANAGERS = ("uv", "poetry", "conda", "mamba", "micromamba", "pixi")
"""These start a command only with their subcommand `run`."""
TRANSPARENT = ("env", "nohup", "nice", "stdbuf", "numactl", "taskset", "uv", "poetry")
"""These replace themselves with their command, or pass signals on to it."""
STOP_OR_REQUEUE = ("trap", "timeout", "sbatch", "scontrol", "scancel", "kill", "pkill", "killall")
"""With these a script may stop its training, or bring its job back, by itself."""
SET_VARIABLES = ("read", "readarray", "mapfile", "getopts", "let", "unset", "printf")
"""These may set the variables that they name, to values that we do not work out."""
DECLARE = ("export", "declare", "typeset", "local", "readonly")
ENVIRONMENT_FILE = re.compile(
    r"(^|/)(activate|(conda|mamba|lmod|modules?|setup-env)\.sh|\.?bashrc|\.?(bash_)?profile|init/(ba)?sh)$"
    r"|^/etc/profile\.d/"
)
"""Matches the files that scripts source to set up their software. They are too complex to follow."""
NOT_TRAINING = re.compile(r"(run_)?(eval|test|prep|download|convert|export|plot|check|tokeniz)(?!.*train)")
"""Matches the names of Python files that do something other than training."""

_KNOWN_PROGRAMS = {*LAUNCHERS, *SHELLS, *WRAPPERS, *PACKAGE_MANAGERS, *STOP_OR_REQUEUE, "srun", "preempt"}
_START_COMMANDS_OUT_OF_SIGHT = (
    "ssh",
    "pdsh",
    "sudo",
    "docker",
    "podman",
    "mpirun",
    "mpiexec",
    "xargs",
    "eval",
)
"""These start a command that may be on another host, or that `preempt run` may not be able to signal."""

_HARMLESS_NAMES = """
    : true false test echo pwd exit return break continue shift wait sleep jobs type hash ulimit umask shopt
    cat ls cp mv rm mkdir rmdir touch ln chmod chgrp chown mktemp stat du df sync tee find diff cmp file
    tar zip unzip gzip gunzip pigz zstd xz rsync scp curl wget aws gsutil rclone git md5sum sha256sum
    grep egrep sed awk cut tr sort uniq head tail wc seq shuf paste comm expr bc jq yq envsubst
    date hostname uname whoami id which whereis printenv basename dirname realpath readlink uuidgen nproc
    free ps top lscpu lsblk uptime ip ifconfig ss netstat getent nslookup host dig ibstat mail logger
    nvidia-smi rocm-smi nvcc gcc squeue sacct sinfo sstat seff module ml spack activate deactivate workon
    pyenv pip pip3 virtualenv wandb huggingface-cli hf tensorboard
"""
_HARMLESS_PROGRAMS = {*_HARMLESS_NAMES.split(), *SET_VARIABLES, *PACKAGE_MANAGERS}
_STARTS_A_COMMAND = re.compile(r"^(run|-exec|-execdir|exec|agent|launch|build-env)$|\bsystem\(")
"""Matches an argument with which a harmless program starts another, as in `conda run` or `find -exec`."""
_HARMLESS_FORMS = [
    r"env|command -[vV] .*|scontrol (-\S+ )?show .*|preempt (status|doctor|--version).*|accelerate env",
    r"set( (?!-\w*a|allexport)\S+)*",  # With -a, every assignment is exported, and we do not follow that.
    r"trap : TERM",  # The manual recommends it, to keep the last lines of the log.
    r"eval \$\((\S*/)?(conda|mamba|micromamba|pixi|pyenv|spack)\.\.\.\)",
    r"python[\d.]* (-V|--version|-m (pip|venv|torch\.utils\.collect_env|tensorboard\.main)\b.*)",
    # This is Python code that only imports, prints or asserts something.
    r"python[\d.]* -c (?!.*(train|preempt|main|fit|run|exec|system|process|popen|kill|\$))"
    r"([^(]*|.*\b(print|assert)\b.*)",
]
"""These commands are harmless, although their programs are not harmless with other arguments."""
_HARMLESS_FORM = re.compile("|".join(_HARMLESS_FORMS), re.DOTALL)


def name_of(word: str) -> str:
    """Return a program's name without its folder."""
    return word.rpartition("/")[2]


def is_harmless(words: list[str]) -> bool:
    """Return whether a command surely neither trains nor acts on the job."""
    program, *arguments = words
    # `command NAME ...` runs NAME, but `command -v NAME` only looks it up.
    is_a_look_up = arguments[:1] in ([], ["-v"], ["-V"])
    if program == "command" and not is_a_look_up:
        program, *arguments = arguments
    if program in ("echo", "printf", "mkdir"):
        return True  # An argument such as "run" is only text for these.
    # Only the system's folders are dropped. A user's own ./test may be anything.
    if re.sub(r"^(/usr)?/bin/", "", program) in _HARMLESS_PROGRAMS:
        return not any(map(_STARTS_A_COMMAND.search, arguments))
    return bool(_HARMLESS_FORM.fullmatch(" ".join([name_of(program), *arguments])))


def is_program(word: str) -> bool:
    """Return whether a word is surely a program, and not the value of an option."""
    if "=" in word:
        return False
    name = name_of(word)
    if name in _KNOWN_PROGRAMS or PYTHON.fullmatch(name):
        return True
    return name.endswith((".py", ".sh"))


def is_plain_program(words: list[str]) -> bool:
    """Return whether an unknown command looks like an installed program such as `trl`, and not a wrapper."""
    is_a_bare_name = re.fullmatch(r"[\w-]+", words[0])
    if not is_a_bare_name or words[0] in _START_COMMANDS_OUT_OF_SIGHT:
        return False
    return not any(map(is_program, words))


def python_target(arguments: list[str]) -> list[str]:
    """Return the arguments of Python or a launcher, from its file or from `-m` on.

    The list is empty if the command names neither a Python file nor a module.
    """
    for index, word in enumerate(arguments):
        if word in ("-m", "-um", "--module"):
            return ["-m", *arguments[index + 1 :]]
        if word.endswith(".py") and not word.startswith("-"):
            return arguments[index:]
        if word in ("-", "-c", "--no-python", "--no_python"):
            break
    return []
