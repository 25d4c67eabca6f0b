"""The options: their one definition, their spellings, and which source wins."""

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
"""JSON: the options given to `attach`, set inside the job."""

MODES = ("managed", "hands_off", "lightning", "submitit")
UNSET = "default"
"""Leaves one of `ON_BY_DEFAULT` to the next source. None does that for the others, but turns these off."""
ON_BY_DEFAULT = ("save_every_s", "save_overhead")
VARIABLE = re.compile(r"\$([A-Za-z_]\w*)|\$\{([A-Za-z_]\w*)\}", re.ASCII)
_OFF = ("none", "null", "off")


@dataclasses.dataclass(frozen=True, init=False)
class Config:
    """The options, checked on construction.

    The first of these wins: a value given here, one given to `attach`, `PREEMPT_<NAME>` in the
    environment, the default.
    """

    signal: str = "USR2"
    mode: str = "managed"
    dir: Path | None = None
    name: str | None = None
    lead_s: float = 120.0
    requeue: bool = True
    max_requeues: int = 1000
    save_every_s: float | None = 1800.0
    save_every_steps: int | None = None
    keep: int = 2
    sync: str = "notify"
    peer_timeout_s: float = 60.0
    hang_timeout_s: float | None = None
    exact: bool = True
    abandon_unfinished: bool = False
    save_overhead: float | None = 0.01
    keep_every_steps: int | None = None
    avoid_failed_nodes: bool = True
    chain: bool = False
    track: str = "all"
    ignore: str = ""
    on_change: str = "refuse"
    split_frozen: bool = True

    def __init__(self, config: Config | Mapping[Any, Any] | None = None, /, **options: Any) -> None:
        overrides = RunContext.current().overrides  # First, as it drops the variables of another job.
        chosen = given(config, **options)
        attached = given(json.loads(os.environ.get(ATTACHED_ENV, "{}")))
        if "signal" in attached and chosen.get("signal", attached["signal"]) != attached["signal"]:
            raise ConfigError(
                f"signal={chosen['signal']} contradicts this job, for which attach() asked Slurm to send "
                f"{attached['signal']}. Set the signal in attach() alone."
            )
        values = {**_from_environment(), **attached, **chosen}
        values.update({name: _parse(name, value, name) for name, value in overrides.items()})
        if values.get("dir") is not None:
            values["dir"] = _expand_variables(values["dir"])
        if values.get("chain"):
            values["requeue"] = False  # The next link goes on, and two would be one too many.
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, values.get(field.name, field.default))
        object.__setattr__(self, "_given", chosen)
        has_interval = "save_every_s" in values or values.get("save_every_steps") is not None
        object.__setattr__(self, "_has_interval", has_interval)

    @property
    def adapts_interval(self) -> bool:
        """Whether `save_overhead` decides when to save, as it does unless an interval is set."""
        return self.save_overhead is not None and not vars(self)["_has_interval"]


def given(config: Config | Mapping[Any, Any] | None = None, /, **options: Any) -> dict[str, Any]:
    """The options that the caller set, checked and in their one spelling. Unset ones are left out."""
    if isinstance(config, Config):
        raw = dict(vars(config)["_given"])
    elif isinstance(config, Mapping):
        # A DictConfig lists a missing ("???") value but raises if it is read. `get` takes it as unset.
        raw = {str(key): config.get(key, _unset(key)) for key in config}
    elif config is None:
        raw = {}
    elif dataclasses.is_dataclass(config):  # What `OmegaConf.to_object` makes of the Hydra group.
        raw = {name: value for name, value in vars(config).items() if name != "defaults"}
    else:
        raise ConfigError(
            f"config={config!r} is not a Config, a mapping or a DictConfig. Options go by name, as in dir=..."
        )
    chosen = {}
    for name, value in [*raw.items(), *options.items()]:
        if name not in _PARSERS:
            raise ConfigError(f"{name!r} is not an option. {suggest(name, _PARSERS)}")
        if value != _unset(name):
            chosen[name] = _parse(name, value, name)
    return chosen


def signal_number(value: object) -> _signal.Signals:
    """The catchable signal that `USR2`, `SIGUSR2`, `usr2`, `12` or `signal.SIGUSR2` names."""
    return _signal.Signals["SIG" + _parse("signal", value, "signal")]


def suggest(wrong: str, choices: Iterable[str]) -> str:
    """A sentence that names the nearest valid choice, or else all of them."""
    valid = list(choices)
    nearest = _nearest(wrong, valid, 0.5)
    return f"Did you mean {nearest}?" if nearest else f"Choose from {', '.join(valid)}."


def _nearest(wrong: str, choices: Iterable[str], cutoff: float) -> str | None:
    import difflib

    by_lower = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(wrong.lower(), by_lower, n=1, cutoff=cutoff)
    return by_lower[matches[0]] if matches else None


def _unset(name: object) -> str | None:
    return UNSET if name in ON_BY_DEFAULT else None


def _from_environment() -> dict[str, Any]:
    values = {}
    for variable, text in os.environ.items():
        if not variable.startswith("PREEMPT_") or not text.strip():
            continue
        name = variable.removeprefix("PREEMPT_").lower()
        if name in _PARSERS:
            values[name] = _parse(name, text, variable)
        elif nearest := _nearest(name, _PARSERS, 0.7):
            raise ConfigError(f"{variable} is not an option. Did you mean PREEMPT_{nearest.upper()}?")
        else:
            # No error: the site's own scripts may use the prefix too.
            import warnings

            warnings.warn(f"preempt: {variable} is not an option, and is ignored.", stacklevel=1)
    return values


def _parse(name: str, value: Any, label: str) -> Any:
    try:
        return _PARSERS[name](value)
    except ValueError as error:
        raise ConfigError(f"{label}={value!r} {error}") from None


def _signal_name(value: Any) -> str:
    text = str(int(value)) if isinstance(value, _signal.Signals) else str(value).strip().upper()
    names = {name.removeprefix("SIG"): member for name, member in _signal.Signals.__members__.items()}
    found = {**names, **{str(int(member)): member for member in names.values()}}.get(text.removeprefix("SIG"))
    uncatchable = (_signal.SIGKILL, _signal.SIGSTOP)
    if found in uncatchable:
        raise ValueError("cannot be caught, so the job would get no warning. Use USR2 or USR1.")
    if found is None:
        catchable = [name for name, member in names.items() if member not in uncatchable]
        nearest = _nearest(text.removeprefix("SIG"), catchable, 0.5) or "USR2"
        raise ValueError(f"is not a signal. Did you mean {nearest}?")
    return found.name.removeprefix("SIG")


def _choice(*choices: str) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        text = str(value).strip().lower()
        if text not in choices:
            raise ValueError(f"is not valid. {suggest(text, choices)}")
        return text

    return parse


def _folder(value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or not str(value).strip():
        raise ValueError("is not a path. Give the run's folder, or leave it unset.")
    if "://" in str(value):
        raise ValueError("is a URL. Give a folder on a file system that all nodes share.")
    return Path(value).expanduser()


def _expand_variables(folder: Path) -> Path:
    """Not in `_folder`: what was given travels to the job as it is, where `$SLURM_JOB_ID` has its value."""
    variables = {**slurm_variables(), **os.environ}
    # `os.path.expandvars` would turn "$EMPTY/runs" into "/runs".
    text = VARIABLE.sub(lambda match: variables.get(match[1] or match[2]) or match[0], str(folder))
    if text == str(folder):
        return folder
    # A folder that really has a "$" in its name keeps it. One that is named "$SCRATCH" is an accident, and
    # counts only for the runs that are in it already.
    first = next(path for path in reversed([folder, *folder.parents]) if VARIABLE.search(path.name))
    literal = folder if VARIABLE.match(first.name) else first
    return folder if os.path.isdir(Path(RunContext.current().cwd, literal)) else Path(text).expanduser()


def _name(value: Any) -> str:
    text = str(value)
    if isinstance(value, bool) or not isinstance(value, str | int) or text.strip() in ("", ".", ".."):
        raise ValueError("is not a folder name. Use a word such as 'pretrain'.")
    if "/" in text or "\0" in text:
        raise ValueError("is not a single folder name. Leave out the slash, or set dir for a path.")
    return text


def _variable_names(value: Any) -> str:
    names = value.replace(",", " ").split() if isinstance(value, str) else value
    if not isinstance(names, Sequence) or not all(
        isinstance(each, str) and each.isidentifier() for each in names
    ):
        raise ValueError(
            "is not a list of names. Give the last part of each, as in 'cache,env' for self.env."
        )
    return ",".join(names)


def _flag(value: Any) -> bool:
    text = str(value).strip().lower()
    if text not in ("true", "1", "yes", "on", "false", "0", "no", "off"):
        raise ValueError("is not valid. Use true or false.")
    return text in ("true", "1", "yes", "on")


def _number(value: Any) -> float:
    try:
        return math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError):
        return math.nan


def _seconds(value: Any) -> float:
    seconds = _number(value)
    if not 0 < seconds < math.inf:
        raise ValueError("is not valid. Use a number of seconds above 0, with no unit.")
    return seconds


def _share(value: Any) -> float:
    share = _number(value)
    if not 0 < share < 1:
        raise ValueError("is not valid. Use a share of the time between 0 and 1, such as 0.01 for 1%.")
    return share


def _count(least: int) -> Callable[[Any], int]:
    def parse(value: Any) -> int:
        count = _number(value)
        if not (count >= least and count.is_integer()):
            raise ValueError(f"is not valid. Use a whole number, {least} or more.")
        return int(count)

    return parse


def _or_off(parser: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def parse(value: Any) -> Any:
        try:
            # YAML reads a bare `off` as False.
            return None if value is False or str(value).strip().lower() in _OFF else parser(value)
        except ValueError as error:
            raise ValueError(f"{error} 'off' turns it off.") from None

    return parse


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "signal": _signal_name,
    "mode": _choice(*MODES),
    "dir": lambda value: None if value is None else _folder(value),
    "name": lambda value: None if value is None else _name(value),
    "lead_s": _seconds,
    "requeue": _flag,
    "max_requeues": _count(0),
    "save_every_s": _or_off(_seconds),
    "save_every_steps": _or_off(_count(1)),
    "keep": _count(1),
    "sync": _choice("notify", "broadcast", "independent"),
    "peer_timeout_s": _seconds,
    "hang_timeout_s": _or_off(_seconds),
    "exact": _flag,
    "abandon_unfinished": _flag,
    "save_overhead": _or_off(_share),
    "keep_every_steps": _or_off(_count(1)),
    "avoid_failed_nodes": _flag,
    "chain": _flag,
    "track": _choice("all", "named"),
    "ignore": _variable_names,
    "on_change": _choice("refuse", "continue"),
    "split_frozen": _flag,
}
