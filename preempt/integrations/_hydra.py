"""What the Hydra group does: check early, attach the launcher's executor, and set up each job.

The group adds `Hooks` to Hydra's callbacks. Before each job they put the group's options and the job's
place in its sweep into the environment, where every guard of that job finds them.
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
from preempt._job.state import run_dir
from preempt._job.state.job import current_job
from preempt._run import series
from preempt._run.run import reserve_id
from preempt.config import ATTACHED_ENV, Config, given, suggest
from preempt.errors import ConfigError
from preempt.integrations._modes import apply_mode
from preempt.integrations._submitit.order import as_attached, resolved, waiting

__all__: list[str] = []

_PER_JOB = {"hydra.job.num", "hydra.job.id", "hydra.job.override_dirname", "hydra.runtime.output_dir"}


class Hooks(Callback):
    """It is pickled with the launcher, so it holds no state."""

    running: ClassVar[DictConfig | None] = None
    """The whole config of the job under way. The task function's copy lacks the `hydra` node."""
    _undo: ClassVar[contextlib.ExitStack] = contextlib.ExitStack()

    def on_run_start(self, config: DictConfig, **kwargs: Any) -> None:
        with _fatal():
            Config(_options(config))

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        with _fatal():
            resolved(_options(config))
            _survey_sweep(config)
            _seed_sampler(config)
        OmegaConf.select(config, "hydra.sweep.dir")  # Resolved once, here, for all of the jobs.
        launcher = config.hydra.launcher and pkgutil.resolve_name(config.hydra.launcher["_target_"])
        if launcher and any(kind.__name__ == "BaseSubmititLauncher" for kind in launcher.__mro__):
            with _fatal():
                from preempt.integrations import _hydra_launcher  # It imports submitit.

                Hooks._undo.enter_context(_hydra_launcher.attach(launcher, _options))

    def on_multirun_end(self, config: DictConfig, **kwargs: Any) -> None:
        Hooks._undo.close()

    def on_job_start(self, config: DictConfig, **kwargs: Any) -> None:
        Hooks._undo.close()
        with _fatal():
            if "${preempt:" in OmegaConf.to_yaml(config):
                _run_dir(config)
            Hooks._undo.enter_context(environment(_job_environment(config)))
            Hooks.running, options = config, Config()
            if waiting:
                waiting.pop()(options, error_in=_error_in)
            else:
                apply_mode(options, always_listen=True)

    def on_job_end(self, config: DictConfig, job_return: JobReturn, **kwargs: Any) -> None:
        Hooks.running = None
        Hooks._undo.close()


def _error_in(returned: JobReturn) -> BaseException | None:
    try:
        _ = returned.return_value
    except BaseException as error:
        return error
    return None


@contextlib.contextmanager
def _fatal() -> Iterator[None]:
    """Hydra turns a callback's exception into a warning, and goes on."""
    try:
        yield
    except Exception as error:
        raise SystemExit(f"preempt: {error}") from error


def _group(config: DictConfig) -> tuple[str, DictConfig]:
    """The group's key and node, wherever the defaults list has put it."""
    queue = [("", config)]
    for prefix, parent in queue:
        for key, node in parent.items_ex(resolve=False):
            if isinstance(node, DictConfig) and f"{prefix}{key!s}" != "hydra":
                if OmegaConf.get_type(node) is Options or (parent is config and key == "preempt"):
                    return f"{prefix}{key!s}", node
                queue.append((f"{prefix}{key!s}.", node))
    return "preempt", OmegaConf.create()


def _options(config: DictConfig) -> dict[str, Any]:
    """The options that are set, less those that only a running job can resolve."""
    node, values = _group(config)[1], {}
    for name in node:
        with contextlib.suppress(InterpolationResolutionError):
            if not OmegaConf.is_missing(node, name):
                values[name] = node[name]
    return given(values)


def _unresolved(node: object) -> Any:
    return OmegaConf.to_container(node, resolve=False)


def _notes(config: DictConfig) -> dict[str, Any]:
    """Hydra copies the resolver cache from a sweep's config to each job's, wherever that runs."""
    notes: dict[str, Any] = OmegaConf.get_cache(config).setdefault("preempt", {})
    return notes


# The sweep, in the process that launches it.


def _survey_sweep(config: DictConfig) -> None:
    """The config shows only the default of a swept option, so this reads the overrides."""
    params = _unresolved(config.hydra.sweeper).get("params") or {}
    overrides = _parse(
        [*(f"{key}={params[key]}" for key in params), *_unresolved(config.hydra.overrides.task)]
    )
    latest = {override.key_or_group: override for override in overrides}
    signal = latest.get(f"{_group(config)[0]}.signal")
    if signal is not None and signal.is_sweep_override():
        raise ConfigError(f"{signal.input_line} sweeps over the signal, but {ONE_SIGNAL}")
    choices = [value.list for each in overrides if isinstance(value := each.value(), ChoiceSweep)]
    _notes(config).update(
        sweep=os.urandom(6).hex(),
        fixed=[key for key, override in latest.items() if not override.is_sweep_override()],
        may_repeat=not config.hydra.sweeper["_target_"].endswith(".BasicSweeper")
        or any(len(set(map(str, values))) < len(values) for values in choices),
    )


def _seed_sampler(config: DictConfig) -> None:
    """A study that is kept in memory begins again after a requeue, so its sampler must pick the same trials.

    The finished ones are then passed over, and the interrupted one goes on.
    """
    sweeper, job = config.hydra.sweeper, current_job()
    sampler = sweeper.get("sampler")
    is_unseeded = isinstance(sampler, DictConfig) and "seed" in sampler and sampler.seed is None
    job_folder = run_dir.job_folder(job)
    if is_unseeded and sweeper.get("storage") is None and job_folder is not None:
        with read_write(sampler):
            sampler.seed = int(run_dir.tag(str(run_dir.job_key(job))), 16)


def _parse(lines: Sequence[str]) -> list[Override]:
    parser, overrides = OverridesParser.create(), []
    for line in lines:
        with contextlib.suppress(HydraException):  # Other sweepers have a grammar of their own.
            overrides += parser.parse_overrides([line])
    return overrides


# One job.


def _job_environment(config: DictConfig) -> dict[str, str]:
    """What makes a `Guard()` follow the group, and find this job's own folder."""
    options = _options(config)
    chosen = Config(options)
    inherited = json.loads(os.environ.get(ATTACHED_ENV, "{}"))
    context, env = RunContext.current(), {}
    changes: dict[str, Any] = {"cwd": config.hydra.runtime.cwd}
    if "signal" in options and "signal" not in inherited:
        env["PREEMPT_SIGNAL"] = options.pop("signal")  # We have not asked Slurm for it, so code may differ.
    number = OmegaConf.select(config, "hydra.job.num")
    if number is not None:
        changes["sweep"] = f"{_notes(config).get('sweep', '')}/{number}"
        if not waiting:  # The jobs share a process, or at least a Slurm job.
            changes["scope"] = f"{context.scope}{number}."
        if chosen.dir or chosen.name:
            changes["subfolder"] = _subfolder(config, number)
    changes["exported"] = {**context.exported, **env}
    if (root := _notes(config).get(f"root {number}")) and likely_rank() == 0:
        changes["root"] = root
    return {**env, **as_attached({**inherited, **options}), **context.to_env(**changes)}


def _subfolder(config: DictConfig, number: int) -> str:
    """The swept values that `dir` and `name` leave out. The job's number would change with the sweep."""
    notes, key = _notes(config), _group(config)[0]
    sources = _sources(config, f"{key}.dir", f"{key}.name")
    if sources & _PER_JOB:
        return ""
    covered = {*notes.get("fixed", ()), *sources}
    overrides = _parse(_unresolved(config.hydra.overrides.task))
    swept = [each for each in overrides if each.key_or_group not in covered]
    words = sorted(f"{each.key_or_group}={each.get_value_element_as_str()}" for each in swept)
    text = "-".join([str(number), *words] if notes.get("may_repeat") else words)
    part = run_dir.tidy(text)
    return part if part == text else f"{part}-{hashlib.sha256(text.encode()).hexdigest()[:6]}"


def _sources(config: DictConfig, *keys: str) -> set[str]:
    """`keys`, and the keys and resolvers that their values are interpolated from, however indirectly."""
    raw, found = _unresolved(config), list(keys)
    for key in found:
        value = raw
        for part in key.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        named = re.findall(r"\$\{([\w.]+)", str(value).replace("${hydra:", "${hydra."))
        found += set(named) - set(found)
    return set(found)


def resolve(what: str, key: str, root: DictConfig) -> str:
    if what not in ("run_dir", "run_id"):
        known = ("${preempt:run_dir}", "${preempt:run_id}")
        raise ConfigError(f"${{preempt:{what}}} is not known. {suggest(f'${{preempt:{what}}}', known)}")
    if what == "run_id":
        return reserve_id(Path(resolve("run_dir", "", root)))
    if key != "hydra.sweep.dir":
        return _run_dir(root if "hydra" in root or Hooks.running is None else Hooks.running)
    notes = _notes(root)
    if "sweep_dir" not in notes:
        folder = Config(_options(root)).dir or run_dir.job_folder(current_job())
        notes["sweep_dir"] = str((folder or run_dir.new_folder(root.hydra.job.name)).absolute())
    return str(notes["sweep_dir"])


def _run_dir(config: DictConfig) -> str:
    """The folder of the job's first guard."""
    notes = _notes(config)
    # A sweep's own config may be asked too, and its answer is copied to the jobs'.
    number = OmegaConf.select(config, "hydra.job.num")
    key = f"run_dir {number}"
    if key not in notes:
        with environment(_job_environment(config) if "hydra" in config else {}):
            options, job = Config(_options(config)), current_job()
            folder = series.foresee(options, job)
            if folder is None:
                root = notes[f"root {number}"] = str(run_dir.new_folder(run_dir.script()))
                with environment(RunContext.current().to_env(root=root)):
                    folder = series.foresee(options, job)
        notes[key] = str(folder)
    return str(notes[key])
