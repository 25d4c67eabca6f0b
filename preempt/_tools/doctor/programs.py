"""The programs and files that the doctor knows by name."""

from __future__ import annotations

import re

PYTHON = re.compile(r"python[\d.]*")
LAUNCHERS = ("torchrun", "accelerate", "deepspeed", "fabric")
LAUNCHER_MODULES = ("torch.distributed.run", "torch.distributed.launch", "accelerate.commands.launch")
SHELLS = ("bash", "sh", "dash")
CONTAINERS = ("apptainer", "singularity", "shifter", "enroot", "podman-hpc", "ch-run")
WRAPPERS = ("env", "nohup", "nice", "stdbuf", "numactl", "taskset", "time", *CONTAINERS)
RUNNERS = ("uv", "poetry", "conda", "mamba", "micromamba", "pixi")
"""These start a command with their subcommand `run`."""
TRANSPARENT = ("env", "nohup", "nice", "stdbuf", "numactl", "taskset", "uv", "poetry")
"""These replace themselves with their command, or pass signals on to it."""
OWN_HANDLING = ("trap", "timeout", "sbatch", "scontrol", "scancel", "kill", "pkill", "killall")
"""With these a script may stop its training, or bring its job back, by itself."""
SET_VARIABLES = ("read", "readarray", "mapfile", "getopts", "let", "unset", "printf")
DECLARE = ("export", "declare", "typeset", "local", "readonly")
ENVIRONMENT_FILE = re.compile(
    r"(^|/)(activate|(conda|mamba|lmod|modules?|setup-env)\.sh|\.?bashrc|\.?(bash_)?profile|init/(ba)?sh)$"
    r"|^/etc/profile\.d/"
)
"""The files that scripts source to set up their software. They are too intricate to follow."""
SIDE_WORK = re.compile(r"(run_)?(eval|test|prep|download|convert|export|plot|check|tokeniz)(?!.*train)")
"""The names of Python files that do something other than training."""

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
_HARMLESS = {*_HARMLESS_NAMES.split(), *SET_VARIABLES, *RUNNERS}
_STARTS_A_COMMAND = re.compile(r"^(run|-exec|-execdir|exec|agent|launch|build-env)$|\bsystem\(")
_HARMLESS_FORMS = [
    r"env|command -[vV] .*|scontrol (-\S+ )?show .*|preempt (status|doctor|--version).*|accelerate env",
    r"set( (?!-\w*a|allexport)\S+)*",  # With -a, every assignment is exported.
    r"trap : TERM",  # The manual recommends it, to keep the last lines of the log.
    r"eval \$\((\S*/)?(conda|mamba|micromamba|pixi|pyenv|spack)\.\.\.\)",
    r"python[\d.]* (-V|--version|-m (pip|venv|torch\.utils\.collect_env|tensorboard\.main)\b.*)",
    # Code that only imports, prints or asserts something.
    r"python[\d.]* -c (?!.*(train|preempt|main|fit|run|exec|system|process|popen|kill|\$))"
    r"([^(]*|.*\b(print|assert)\b.*)",
]
_HARMLESS_FORM = re.compile("|".join(_HARMLESS_FORMS), re.DOTALL)


def name_of(word: str) -> str:
    return word.rpartition("/")[2]


def is_harmless(words: list[str]) -> bool:
    """Whether a command neither trains nor acts on the job."""
    program, *arguments = words
    if program == "command" and arguments and arguments[0] not in ("-v", "-V"):
        program, *arguments = arguments
    if re.sub(r"^(/usr)?/bin/", "", program) in _HARMLESS:
        return program in ("echo", "printf", "mkdir") or not any(map(_STARTS_A_COMMAND.search, arguments))
    return bool(_HARMLESS_FORM.fullmatch(" ".join([name_of(program), *arguments])))


def is_program(word: str) -> bool:
    """Whether a word is surely a program, and not the value of an option."""
    name = name_of(word)
    is_known = name in (*LAUNCHERS, *SHELLS, *WRAPPERS, *RUNNERS, *OWN_HANDLING, "srun", "preempt")
    return "=" not in word and (is_known or bool(PYTHON.fullmatch(name)) or name.endswith((".py", ".sh")))


def is_plain_program(words: list[str]) -> bool:
    """Whether a command that we do not know looks like an installed program, and not like a wrapper."""
    goes_elsewhere = words[0] in (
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
    return bool(re.fullmatch(r"[\w-]+", words[0])) and not goes_elsewhere and not any(map(is_program, words))


def python_target(arguments: list[str]) -> list[str]:
    """The arguments of Python or a launcher, from its file or `-m` on. Empty if there is neither."""
    for at, word in enumerate(arguments):
        if word in ("-m", "-um", "--module"):
            return ["-m", *arguments[at + 1 :]]
        if word.endswith(".py") and not word.startswith("-"):
            return arguments[at:]
        if word in ("-", "-c", "--no-python", "--no_python"):
            break
    return []
