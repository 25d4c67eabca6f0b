"""What Hydra's config group `preempt` does: it checks the options early, and sets up each job.

The group adds `Hooks` to Hydra's callbacks. Before a sweep, the hooks check the options and attach the
executor of the submitit launcher. Before each job, they put the group's options and the job's place in its
sweep into the environment, where every guard of that job finds them. A "job" here is Hydra's: one call of the
task function.

`resolve` is the resolver behind `${preempt:run_dir}` and `${preempt:run_id}`.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import pkgutil
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ChoiceSweep, Override
from hydra.core.utils import JobReturn
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf, read_write
from omegaconf.errors import InterpolationResolutionError

from preempt._base.launch_context import RunContext, environment
from preempt._base.this_rank import likely_rank
from preempt._hydra_schema import ONE_SIGNAL, Options
from preempt._job.state import file_names, identity
from preempt._job.state.job import current_job
from preempt._run import run_dir, series
from preempt._run.run import reserve_id
from preempt.config import ATTACHED_ENV, Config, given, suggest
from preempt.errors import ConfigError
from preempt.integrations._modes import apply_mode
from preempt.integrations._submitit.job_spec import as_attached, deferred_tasks, job_config

__all__: list[str] = []

_PER_JOB_KEYS = {"hydra.job.num", "hydra.job.id", "hydra.job.override_dirname", "hydra.runtime.output_dir"}
"""The values of these keys differ between the jobs of a sweep."""


class Hooks(Callback):
    """Our Hydra callback. It is pickled with the launcher, so it must keep its name and hold no state."""

    running: ClassVar[DictConfig | None] = None
    """The whole config of the job under way. The task function's copy lacks the `hydra` node."""
    _undo: ClassVar[contextlib.ExitStack] = contextlib.ExitStack()

    def on_run_start(self, config: DictConfig, **kwargs: Any) -> None:
        with _exiting_on_error():
            Config(_options(config))  # This only checks them.

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        """Check and prepare a sweep. This runs once, in the process that launches it."""
        with _exiting_on_error():
            job_config(_options(config))  # This only checks them.
            _survey_sweep(config)
            _seed_sampler(config)
        OmegaConf.select(config, "hydra.sweep.dir")  # It is resolved once, here, for all of the jobs.
        if not config.hydra.launcher:
            return
        launcher_class = pkgutil.resolve_name(config.hydra.launcher["_target_"])
        if any(cls.__name__ == "BaseSubmititLauncher" for cls in launcher_class.__mro__):
            with _exiting_on_error():
                from preempt.integrations import _hydra_launcher  # It imports submitit.

                Hooks._undo.enter_context(_hydra_launcher.attach(launcher_class, _options))

    def on_multirun_end(self, config: DictConfig, **kwargs: Any) -> None:
        Hooks._undo.close()

    def on_job_start(self, config: DictConfig, **kwargs: Any) -> None:
        """Set the job's environment and apply its mode. This runs in the job, before the task function."""
        Hooks._undo.close()
        with _exiting_on_error():
            if "${preempt:" in OmegaConf.to_yaml(config):
                _run_dir(config)  # Choose the folder now, so that the environment leads the guard to it.
            Hooks._undo.enter_context(environment(_job_environment(config)))
            options = Config()
            Hooks.running = config
            if deferred_tasks:  # The submitit launcher runs this job, and its task waits for the options.
                begin_task = deferred_tasks.pop()
                begin_task(options, error_in=_error_in)
            else:
                apply_mode(options, always_listen=True)

    def on_job_end(self, config: DictConfig, job_return: JobReturn, **kwargs: Any) -> None:
        Hooks.running = None
        Hooks._undo.close()


def _error_in(returned: JobReturn) -> BaseException | None:
    """Return the error that a job has raised, if any. Hydra raises it again when we ask for the value."""
    try:
        _ = returned.return_value
    except BaseException as error:
        return error
    return None


@contextlib.contextmanager
def _exiting_on_error() -> Iterator[None]:
    """End the app over an error in the block. Hydra would turn it into a warning, and go on."""
    try:
        yield
    except Exception as error:
        raise SystemExit(f"preempt: {error}") from error


def _find_group(config: DictConfig) -> tuple[str, DictConfig]:
    """Return the group's key and node, wherever the defaults list has put it."""
    queue = [("", config)]
    for prefix, parent in queue:
        for name, node in parent.items_ex(resolve=False):
            key = f"{prefix}{name!s}"
            if not isinstance(node, DictConfig) or key == "hydra":
                continue
            is_at_usual_place = parent is config and name == "preempt"
            if OmegaConf.get_type(node) is Options or is_at_usual_place:
                return key, node
            queue.append((f"{key}.", node))
    return "preempt", OmegaConf.create()


def _options(config: DictConfig) -> dict[str, Any]:
    """Return the options that are set, except for those that only a running job can resolve."""
    _key, node = _find_group(config)
    values = {}
    for name in node:
        with contextlib.suppress(InterpolationResolutionError):
            if not OmegaConf.is_missing(node, name):
                values[name] = node[name]
    return given(values)


def _unresolved(node: object) -> Any:
    return OmegaConf.to_container(node, resolve=False)


def _cache(config: DictConfig) -> dict[str, Any]:
    """Return our part of the config's resolver cache. Its keys are in the pickles of queued jobs.

    Hydra copies that cache from a sweep's config to each job's, wherever the job runs. So it is our way to
    tell the jobs about their sweep.
    """
    cache: dict[str, Any] = OmegaConf.get_cache(config).setdefault("preempt", {})
    return cache


# The sweep, in the process that launches it.


def _survey_sweep(config: DictConfig) -> None:
    """Refuse a sweep over the signal, and note what the jobs need to know to choose their folders."""
    # The config shows only the default of a swept option, so we read the overrides.
    params = _unresolved(config.hydra.sweeper).get("params") or {}
    lines = [f"{key}={value}" for key, value in params.items()]
    overrides = _parse_overrides([*lines, *_unresolved(config.hydra.overrides.task)])
    latest = {override.key_or_group: override for override in overrides}
    group_key, _node = _find_group(config)
    signal = latest.get(f"{group_key}.signal")
    if signal is not None and signal.is_sweep_override():
        raise ConfigError(f"{signal.input_line} sweeps over the signal, but {ONE_SIGNAL}")
    _cache(config).update(
        sweep=os.urandom(6).hex(),
        fixed=[key for key, override in latest.items() if not override.is_sweep_override()],
        may_repeat=_may_repeat_values(config, overrides),
    )


def _may_repeat_values(config: DictConfig, overrides: list[Override]) -> bool:
    """Return whether two jobs of the sweep may get the same values."""
    if not config.hydra.sweeper["_target_"].endswith(".BasicSweeper"):
        return True
    for override in overrides:
        value = override.value()
        if isinstance(value, ChoiceSweep) and len(set(map(str, value.list))) < len(value.list):
            return True
    return False


def _seed_sampler(config: DictConfig) -> None:
    """Give a seed to a sweeper's sampler, such as Optuna's, if its study is kept in memory only.

    Such a study begins again after a requeue, so its sampler must pick the same trials. The finished ones are
    then skipped, and the interrupted one goes on.
    """
    sweeper = config.hydra.sweeper
    job = current_job()
    sampler = sweeper.get("sampler")
    is_unseeded = isinstance(sampler, DictConfig) and "seed" in sampler and sampler.seed is None
    can_be_started_again = identity.job_folder(job) is not None
    if is_unseeded and sweeper.get("storage") is None and can_be_started_again:
        with read_write(sampler):
            sampler.seed = int(file_names.tag(str(identity.job_key(job))), 16)


def _parse_overrides(lines: Sequence[str]) -> list[Override]:
    """Parse the lines that are in Hydra's own grammar, and skip the others."""
    parser = OverridesParser.create()
    overrides = []
    for line in lines:
        with contextlib.suppress(HydraException):  # Other sweepers have a grammar of their own.
            overrides += parser.parse_overrides([line])
    return overrides


# One job.


def _job_environment(config: DictConfig) -> dict[str, str]:
    """Return the variables that make a `Guard()` follow the group, and find this job's own folder."""
    options = _options(config)
    chosen = Config(options)
    attached_options = json.loads(os.environ.get(ATTACHED_ENV, "{}"))
    context = RunContext.current()
    variables = {}
    if "signal" in options and "signal" not in attached_options:
        # We have not asked Slurm for this signal, so the user's code may choose another.
        variables["PREEMPT_SIGNAL"] = options.pop("signal")

    changes: dict[str, Any] = {"cwd": config.hydra.runtime.cwd}
    number = OmegaConf.select(config, "hydra.job.num")
    if number is not None:  # The job is part of a sweep.
        changes["sweep"] = f"{_cache(config).get('sweep', '')}/{number}"
        if not deferred_tasks:  # The jobs share a process, or at least a Slurm job.
            changes["scope"] = f"{context.scope}{number}."
        if chosen.dir or chosen.name:
            changes["subfolder"] = _subfolder(config, number)
    changes["exported"] = {**context.exported, **variables}
    root = _cache(config).get(f"root {number}")
    if root and likely_rank() == 0:
        changes["root"] = root
    return {**variables, **as_attached({**attached_options, **options}), **context.to_env(**changes)}


def _subfolder(config: DictConfig, number: int) -> str:
    """Name a job's subfolder after the swept values that `dir` and `name` do not mention.

    The job's number would be simpler, but it changes when a later sweep has other values.
    """
    cache = _cache(config)
    group_key, _node = _find_group(config)
    sources = _interpolation_sources(config, f"{group_key}.dir", f"{group_key}.name")
    if sources & _PER_JOB_KEYS:
        return ""
    left_out = {*cache.get("fixed", ()), *sources}
    overrides = _parse_overrides(_unresolved(config.hydra.overrides.task))
    swept = [override for override in overrides if override.key_or_group not in left_out]
    words = sorted(f"{override.key_or_group}={override.get_value_element_as_str()}" for override in swept)
    if cache.get("may_repeat"):
        words.insert(0, str(number))
    text = "-".join(words)
    name = file_names.tidy(text)
    if name == text:
        return name
    return f"{name}-{hashlib.sha256(text.encode()).hexdigest()[:6]}"  # Two texts may be tidied to one name.


def _interpolation_sources(config: DictConfig, *keys: str) -> set[str]:
    """Return `keys`, and the keys and resolvers that their values are built from, however indirectly."""
    raw_config = _unresolved(config)
    found = list(keys)
    for key in found:  # The list grows as we go.
        value = raw_config
        for part in key.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        named = re.findall(r"\$\{([\w.]+)", str(value).replace("${hydra:", "${hydra."))
        found += set(named) - set(found)
    return set(found)


# The resolver.


def resolve(what: str, key: str, root: DictConfig) -> str:
    """Return the value of `${preempt:<what>}`, where that stands at `key` in the config `root`."""
    if what not in ("run_dir", "run_id"):
        written = f"${{preempt:{what}}}"
        known = ("${preempt:run_dir}", "${preempt:run_id}")
        raise ConfigError(f"{written} is not known. {suggest(written, known)}")
    if what == "run_id":
        return reserve_id(Path(resolve("run_dir", "", root)))
    if key == "hydra.sweep.dir":
        return _sweep_dir(root)
    if "hydra" not in root and Hooks.running is not None:  # This is the task function's copy.
        return _run_dir(Hooks.running)
    return _run_dir(root)


def _sweep_dir(config: DictConfig) -> str:
    """Return a folder for the whole sweep, which has no run of its own."""
    cache = _cache(config)
    if "sweep_dir" not in cache:
        folder = Config(_options(config)).dir or identity.job_folder(current_job())
        if folder is None:
            folder = identity.new_folder(config.hydra.job.name)
        cache["sweep_dir"] = str(folder.absolute())
    return str(cache["sweep_dir"])


def _run_dir(config: DictConfig) -> str:
    """Return the folder that the job's first guard will take."""
    cache = _cache(config)
    # A sweep's own config may be asked too, and its cache is copied to the jobs. So the keys have the number.
    number = OmegaConf.select(config, "hydra.job.num")
    key = f"run_dir {number}"
    if key in cache:
        return str(cache[key])
    with environment(_job_environment(config) if "hydra" in config else {}):
        options = Config(_options(config))
        job = current_job()
        folder = series.predict_folder(options, job)
        if folder is None:  # The guard would make a new folder. We choose it now, and tell the guard.
            root = str(identity.new_folder(run_dir.script()))
            cache[f"root {number}"] = root
            with environment(RunContext.current().to_env(root=root)):
                folder = series.predict_folder(options, job)
    cache[key] = str(folder)
    return str(folder)
