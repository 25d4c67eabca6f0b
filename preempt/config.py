"""The options: their defaults, the spellings that each accepts, and which source of a value wins.

An option can come from the script, from Hydra, from `attach` or from the environment. Values from a command
line or the environment are text, so each option has a parser that checks a value and brings it into one form.
`_PARSERS` at the end of this file lists them.

A `Config` remembers which options its caller gave. When it is passed on, only those travel with it, so a
`Config` that is made on a login node does not hide the environment of the job.
"""

from __future__ import annotations

import dataclasses
import json
import math
import os
import re
import signal as _signal
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from preempt._base.launch_context import RunContext, slurm_variables
from preempt.errors import ConfigError

ATTACHED_ENV = "_PREEMPT_ATTACHED"
"""The variable that holds, inside a job, the options that were given to `attach`, as JSON."""

MODES = ("managed", "hands_off", "lightning", "submitit")

ON_BY_DEFAULT = ("save_every_s", "save_overhead")
"""The options for which None means "off". For all others, None means "not set here"."""
UNSET = "default"
"""The value that means "not set here" for the options in `ON_BY_DEFAULT`."""

VARIABLE = re.compile(r"\$([A-Za-z_]\w*)|\$\{([A-Za-z_]\w*)\}", re.ASCII)
"""Matches `$NAME` and `${NAME}` in a path."""

_ENV_PREFIX = "PREEMPT_"
_WORDS_FOR_OFF = ("none", "null", "off")
_WORDS_FOR_TRUE = ("true", "1", "yes", "on")
_WORDS_FOR_FALSE = ("false", "0", "no", "off")
_UNCATCHABLE_SIGNALS = (_signal.SIGKILL, _signal.SIGSTOP)

_Parser = Callable[[Any], Any]


@dataclasses.dataclass(frozen=True, init=False)
class Config:
    """The options of a guard. They are checked when the object is made, and cannot be changed afterwards.

    You need this class only to share options between several guards or callbacks, since each of those also
    takes the options as keyword arguments. The manual gives the reason for each default.

    Each option takes its value from the first of these sources that sets it:

    1. The keyword arguments, and then `config`.
    2. The options that were given to `preempt.integrations.submitit.attach`.
    3. The environment variable `PREEMPT_<NAME>`, such as `PREEMPT_LEAD_S`.
    4. The default.

    All ranks must have the same `mode`, `sync`, `save_every_steps` and `keep_every_steps`.

    Args:
        config: Another `Config`, a mapping of options, or an OmegaConf `DictConfig`.
        **options: Single options, by the names of the attributes of this class. The value None leaves an
            option to the next source, except that it turns off `save_every_s` and `save_overhead`.

    Raises:
        PreemptError: A name is not an option, or a value is not valid. The error is also a `ValueError`.

    Example:
        ::

            config = preempt.Config(signal="USR1", save_every_steps=500)
            guard = preempt.Guard(config, keep=3)
    """

    signal: str = "USR2"
    """The warning signal, which Slurm sends before the time limit. It must match `#SBATCH --signal`."""
    mode: str = "managed"
    """Who owns the signals: "managed" for the guard, or else "hands_off", "lightning" or "submitit"."""
    dir: Path | None = None
    """The run's folder. By default, each job gets its own folder below `preempt-runs`."""
    name: str | None = None
    """A subfolder for this training, for a script that has several."""
    lead_s: float = 120.0
    """How many seconds before its time limit the job stops. A step and a save must fit in this time."""
    requeue: bool = True
    """Whether to call `scontrol requeue` after a stop."""
    max_requeues: int = 1000
    """How often the job may be started again. Retries and the links of a chain count too."""
    save_every_s: float | None = 1800.0
    """The seconds between periodic saves. While this is not set, it is only the limit for `save_overhead`."""
    save_every_steps: int | None = None
    """Save at each multiple of this many steps."""
    keep: int = 2
    """How many of the newest checkpoints to keep."""
    sync: str = "notify"
    """How the ranks agree on a stop: "notify", "broadcast" or "independent"."""
    peer_timeout_s: float = 60.0
    """The job ends within this many seconds of a rank falling silent."""
    hang_timeout_s: float | None = None
    """End the job if it reaches no safe point for this many seconds. The time of saves does not count."""
    exact: bool = True
    """Whether to patch loaders and DDP, so that a resumed run gives the same bits."""
    abandon_unfinished: bool = False
    """Whether a requeued job may leave its interrupted run unfinished, and begin other trainings."""
    save_overhead: float | None = 0.01
    """The share of the time that periodic saves may cost. It applies only if no interval is set."""
    keep_every_steps: int | None = None
    """Save at each multiple of this many steps, and never prune those checkpoints."""
    avoid_failed_nodes: bool = True
    """Whether to keep a requeued job off a node that has failed."""
    chain: bool = False
    """Whether jobs of the same name continue one run, one after the other. This turns `requeue` off."""
    track: str = "all"
    """What to save: "all" that the loops change, or only the objects that are "named" in `resume()`."""
    ignore: str = ""
    """The names of variables and attributes that are not to be saved, as a list or with commas."""
    on_change: str = "refuse"
    """What to do if the folder's checkpoint is from a different training: "refuse" or "continue"."""
    split_frozen: bool = True
    """Under Lightning: whether to write large frozen weights once, beside `lightning.ckpt`."""

    def __init__(self, config: Config | Mapping[Any, Any] | None = None, /, **options: Any) -> None:
        # This comes first, because it also removes the variables that we have inherited from another job.
        forced_by_launcher = RunContext.current().overrides
        from_caller = given(config, **options)
        from_attach = given(json.loads(os.environ.get(ATTACHED_ENV, "{}")))
        _check_same_signal(from_caller, from_attach)

        values = {**_from_environment(), **from_attach, **from_caller}
        for name, value in forced_by_launcher.items():
            values[name] = _parse(name, value, label=name)
        if values.get("dir") is not None:
            values["dir"] = _expand_variables(values["dir"])
        if values.get("chain"):
            values["requeue"] = False  # The next link goes on with the run. A requeued job would do so too.

        # The class is frozen, so we cannot assign to its attributes in the usual way.
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, values.get(field.name, field.default))
        object.__setattr__(self, "_given", from_caller)
        has_interval = "save_every_s" in values or values.get("save_every_steps") is not None
        object.__setattr__(self, "_has_interval", has_interval)

    @property
    def adapts_interval(self) -> bool:
        """Whether `save_overhead` decides when to save. It does unless it is off, or an interval is set."""
        return self.save_overhead is not None and not vars(self)["_has_interval"]


# The sources of values.


def given(config: Config | Mapping[Any, Any] | None = None, /, **options: Any) -> dict[str, Any]:
    """Return the options that the caller has set, checked and in their one form. Unset ones are left out."""
    chosen = {}
    for name, value in [*_as_dict(config).items(), *options.items()]:
        if name not in _PARSERS:
            raise ConfigError(f"{name!r} is not an option. {suggest(name, _PARSERS)}")
        if value != _value_for_unset(name):
            chosen[name] = _parse(name, value, label=name)
    return chosen


def _as_dict(config: Config | Mapping[Any, Any] | None) -> dict[str, Any]:
    """Return the options in `config`, which are not checked yet."""
    if config is None:
        return {}
    if isinstance(config, Config):
        return dict(vars(config)["_given"])
    if isinstance(config, Mapping):
        # A `DictConfig` lists a missing value ("???"), but raises if it is read. `get` treats it as unset.
        return {str(key): config.get(key, _value_for_unset(key)) for key in config}
    if dataclasses.is_dataclass(config):  # `OmegaConf.to_object` makes a dataclass of our Hydra group.
        return {name: value for name, value in vars(config).items() if name != "defaults"}
    raise ConfigError(
        f"config={config!r} is not a Config, a mapping or a DictConfig. Options go by name, as in dir=..."
    )


def _value_for_unset(name: object) -> str | None:
    return UNSET if name in ON_BY_DEFAULT else None


def _from_environment() -> dict[str, Any]:
    """Return the options that `PREEMPT_*` variables set. An empty variable counts as not set."""
    values = {}
    for variable, text in os.environ.items():
        if not variable.startswith(_ENV_PREFIX) or not text.strip():
            continue
        name = variable.removeprefix(_ENV_PREFIX).lower()
        if name in _PARSERS:
            values[name] = _parse(name, text, label=variable)
        else:
            _complain_of_unknown_variable(variable, name)
    return values


def _complain_of_unknown_variable(variable: str, name: str) -> None:
    """Raise for a typing mistake. Otherwise only warn, since the cluster may use our prefix too."""
    nearest = _nearest(name, _PARSERS, cutoff=0.7)
    if nearest is not None:
        raise ConfigError(f"{variable} is not an option. Did you mean {_ENV_PREFIX}{nearest.upper()}?")
    import warnings

    warnings.warn(f"preempt: {variable} is not an option, and is ignored.", stacklevel=1)


def _check_same_signal(from_caller: Mapping[str, Any], from_attach: Mapping[str, Any]) -> None:
    """The job was submitted with the signal of `attach`, so the script cannot choose another one."""
    if "signal" not in from_caller or "signal" not in from_attach:
        return
    if from_caller["signal"] != from_attach["signal"]:
        raise ConfigError(
            f"signal={from_caller['signal']} contradicts this job, for which attach() asked Slurm to send "
            f"{from_attach['signal']}. Set the signal in attach() alone."
        )


def _expand_variables(folder: Path) -> Path:
    """Replace `$NAME` in `folder` by the variable's value. A variable that is unset or empty stays as it is.

    The parser of `dir` does not do this. What the caller gave must travel to the job as it is, because only
    there does `$SLURM_JOB_ID` have a value.
    """
    variables = {**slurm_variables(), **os.environ}

    def value_of(match: re.Match[str]) -> str:
        name = match[1] or match[2]
        # `os.path.expandvars` would put in an empty value too, and turn "$EMPTY/runs" into "/runs".
        return variables.get(name) or match[0]

    expanded = VARIABLE.sub(value_of, str(folder))
    if expanded == str(folder) or _exists_unexpanded(folder):
        return folder
    return Path(expanded).expanduser()


def _exists_unexpanded(folder: Path) -> bool:
    """Whether the `$` in this path is really part of a folder's name."""
    top_down = [*reversed(folder.parents), folder]
    first_with_a_variable = next(path for path in top_down if VARIABLE.search(path.name))
    # A folder with a name such as "cost$usd" is meant that way. One that is called "$SCRATCH" was made by
    # accident, and counts only for the runs that are in it already.
    looks_like_an_accident = VARIABLE.match(first_with_a_variable.name)
    must_exist = folder if looks_like_an_accident else first_with_a_variable
    return os.path.isdir(Path(RunContext.current().cwd, must_exist))


# Helpers for other modules too.


def signal_number(value: object) -> _signal.Signals:
    """Return the catchable signal that `USR2`, `SIGUSR2`, `usr2`, `12` or `signal.SIGUSR2` names."""
    return _signal.Signals["SIG" + _parse("signal", value, label="signal")]


def suggest(wrong: str, choices: Iterable[str]) -> str:
    """Return a sentence that names the valid choice nearest to `wrong`, or else all of them."""
    valid = list(choices)
    nearest = _nearest(wrong, valid, cutoff=0.5)
    return f"Did you mean {nearest}?" if nearest else f"Choose from {', '.join(valid)}."


def _nearest(wrong: str, choices: Iterable[str], cutoff: float) -> str | None:
    """Return the choice that is most like `wrong`, if its similarity, from 0 to 1, is at least `cutoff`."""
    import difflib  # Only errors need it, and this module must load quickly.

    by_lower_case = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(wrong.lower(), by_lower_case, n=1, cutoff=cutoff)
    return by_lower_case[matches[0]] if matches else None


# The parsers. Each returns a value in its one form, or raises `ValueError`. The text of that error is the end
# of a sentence, which `_parse` begins with the option's name and value.


def _parse(name: str, value: Any, *, label: str) -> Any:
    """Parse a value of the option `name`. An error calls the option `label`, as the user has spelled it."""
    try:
        return _PARSERS[name](value)
    except ValueError as error:
        raise ConfigError(f"{label}={value!r} {error}") from None


def _signal_name(value: Any) -> str:
    """Return the signal's name without "SIG"."""
    if isinstance(value, _signal.Signals):
        value = int(value)
    text = str(value).strip().upper().removeprefix("SIG")
    by_name = {name.removeprefix("SIG"): member for name, member in _signal.Signals.__members__.items()}
    by_number = {str(int(member)): member for member in by_name.values()}
    found = by_name.get(text) or by_number.get(text)
    if found in _UNCATCHABLE_SIGNALS:
        raise ValueError("cannot be caught, so the job would get no warning. Use USR2 or USR1.")
    if found is None:
        catchable = [name for name, member in by_name.items() if member not in _UNCATCHABLE_SIGNALS]
        nearest = _nearest(text, catchable, cutoff=0.5) or "USR2"
        raise ValueError(f"is not a signal. Did you mean {nearest}?")
    return found.name.removeprefix("SIG")


def _folder(value: Any) -> Path | None:
    if value is None:
        return None
    if not isinstance(value, str | os.PathLike) or not str(value).strip():
        raise ValueError("is not a path. Give the run's folder, or leave it unset.")
    if "://" in str(value):
        raise ValueError("is a URL. Give a folder on a file system that all nodes share.")
    return Path(value).expanduser()


def _subfolder_name(value: Any) -> str | None:
    if value is None:
        return None
    text = str(value)
    is_text_or_number = isinstance(value, str | int) and not isinstance(value, bool)
    if not is_text_or_number or text.strip() in ("", ".", ".."):
        raise ValueError("is not a folder name. Use a word such as 'pretrain'.")
    if "/" in text or "\0" in text:
        raise ValueError("is not a single folder name. Leave out the slash, or set dir for a path.")
    return text


def _variable_names(value: Any) -> str:
    """Accept a list of names, or a text with commas or spaces between them. Return them with commas."""
    names = value.replace(",", " ").split() if isinstance(value, str) else value
    if isinstance(names, Sequence) and all(_is_identifier(name) for name in names):
        return ",".join(names)
    raise ValueError("is not a list of names. Give the last part of each, as in 'cache,env' for self.env.")


def _is_identifier(name: object) -> bool:
    return isinstance(name, str) and name.isidentifier()


def _flag(value: Any) -> bool:
    text = str(value).strip().lower()
    if text in _WORDS_FOR_TRUE:
        return True
    if text in _WORDS_FOR_FALSE:
        return False
    raise ValueError("is not valid. Use true or false.")


def _number_or_nan(value: Any) -> float:
    """Return NaN for anything that is not a number. NaN fails every comparison, and so every range check."""
    if isinstance(value, bool):
        return math.nan
    try:
        return float(value)
    except (TypeError, ValueError):
        return math.nan


def _seconds(value: Any) -> float:
    seconds = _number_or_nan(value)
    if not 0 < seconds < math.inf:
        raise ValueError("is not valid. Use a number of seconds above 0, with no unit.")
    return seconds


def _share(value: Any) -> float:
    share = _number_or_nan(value)
    if not 0 < share < 1:
        raise ValueError("is not valid. Use a share of the time between 0 and 1, such as 0.01 for 1%.")
    return share


def _whole_number(least: int) -> _Parser:
    """Return a parser for whole numbers from `least` up. It also accepts spellings such as "1e3"."""

    def parse(value: Any) -> int:
        number = _number_or_nan(value)
        if number >= least and number.is_integer():
            return int(number)
        raise ValueError(f"is not valid. Use a whole number, {least} or more.")

    return parse


def _one_of(*choices: str) -> _Parser:
    """Return a parser for these words, in upper or lower case."""

    def parse(value: Any) -> str:
        text = str(value).strip().lower()
        if text not in choices:
            raise ValueError(f"is not valid. {suggest(text, choices)}")
        return text

    return parse


def _or_off(parser: _Parser) -> _Parser:
    """Return a parser that also accepts "off", for which it returns None."""

    def parse(value: Any) -> Any:
        # YAML reads a bare `off` as False.
        if value is False or str(value).strip().lower() in _WORDS_FOR_OFF:
            return None
        try:
            return parser(value)
        except ValueError as error:
            raise ValueError(f"{error} 'off' turns it off.") from None

    return parse


_PARSERS: dict[str, _Parser] = {
    "signal": _signal_name,
    "mode": _one_of(*MODES),
    "dir": _folder,
    "name": _subfolder_name,
    "lead_s": _seconds,
    "requeue": _flag,
    "max_requeues": _whole_number(least=0),
    "save_every_s": _or_off(_seconds),
    "save_every_steps": _or_off(_whole_number(least=1)),
    "keep": _whole_number(least=1),
    "sync": _one_of("notify", "broadcast", "independent"),
    "peer_timeout_s": _seconds,
    "hang_timeout_s": _or_off(_seconds),
    "exact": _flag,
    "abandon_unfinished": _flag,
    "save_overhead": _or_off(_share),
    "keep_every_steps": _or_off(_whole_number(least=1)),
    "avoid_failed_nodes": _flag,
    "chain": _flag,
    "track": _one_of("all", "named"),
    "ignore": _variable_names,
    "on_change": _one_of("refuse", "continue"),
    "split_frozen": _flag,
}
