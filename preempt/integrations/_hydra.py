"""What the Hydra group does: check early, attach the launcher's executor, and set up each job."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ChoiceSweep, Override
from hydra.core.utils import JobReturn, JobStatus
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import InterpolationResolutionError

from hydra_plugins.preempt_plugin._schema import Options
from preempt._log import log
from preempt._run import run_dir
from preempt.config import ATTACHED_ENV, Config, given
from preempt.errors import ConfigError
from preempt.integrations._modes import apply_mode
from preempt.integrations._submitit.order import as_attached, environment, resolved
from preempt.slurm.job import Job
from preempt.sync.group import likely_rank

__all__: list[str] = []

_LAUNCHER = "hydra_plugins.hydra_submitit_launcher.submitit_launcher"
_LAUNCHERS_DELAY_S = 120
_SUBMITITS_TIMEOUTS = 3
_ONE_SIGNAL = "one job array has one --signal line. Launch once for each signal."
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
        OmegaConf.select(config, "hydra.sweep.dir")  # Resolved once, here, for all of the jobs.
        launcher = getattr(sys.modules.get(_LAUNCHER), "BaseSubmititLauncher", None)
        if launcher is not None and not hasattr(launcher.launch, "__wrapped__"):
            launcher.launch = _attaching(launcher.launch)

    def on_job_start(self, config: DictConfig, **kwargs: Any) -> None:
        Hooks._undo.close()
        with _fatal():
            if "${preempt:" in OmegaConf.to_yaml(config):
                _run_dir(config)
            Hooks._undo.enter_context(environment(_job_environment(config)))
            Hooks.running, options = config, Config()
            if (task := _waiting_task()) is None:
                _warn_of_a_dated_dir(config)
                apply_mode(options)
                return
            # The launcher's checkpoint() would only pickle the launcher again, and `run_job` returns errors.
            task.has_state, task.is_failure = False, lambda returned: returned.status is JobStatus.FAILED
            task.begin(options)

    def on_job_end(self, config: DictConfig, job_return: JobReturn, **kwargs: Any) -> None:
        Hooks.running = None
        Hooks._undo.close()


@contextlib.contextmanager
def _fatal() -> Iterator[None]:
    """Hydra turns a callback's exception into a warning, and goes on."""
    try:
        yield
    except Exception as error:
        raise SystemExit(f"preempt: {error}") from error


def _waiting_task() -> Any:
    module = sys.modules.get("preempt.integrations._submitit.task")
    return module and module.Task.deferred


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
        raise ConfigError(f"{signal.input_line} sweeps over the signal, but {_ONE_SIGNAL}")
    choices = [value.list for each in overrides if isinstance(value := each.value(), ChoiceSweep)]
    _notes(config).update(
        sweep=os.urandom(6).hex(),
        fixed=[key for key, override in latest.items() if not override.is_sweep_override()],
        may_repeat=not config.hydra.sweeper["_target_"].endswith(".BasicSweeper")
        or any(len(set(map(str, values))) < len(values) for values in choices),
    )


def _parse(lines: Sequence[str]) -> list[Override]:
    parser, overrides = OverridesParser.create(), []
    for line in lines:
        with contextlib.suppress(HydraException):  # Other sweepers have a grammar of their own.
            overrides += parser.parse_overrides([line])
    return overrides


def _attaching(launch: Callable[..., Any]) -> Callable[..., Any]:
    """The stock launcher makes its executor inside `launch`, and offers no other way to reach it."""

    @functools.wraps(launch)
    def attached_launch(self: Any, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Any:
        if not any(isinstance(each, Hooks) for each in self.hydra_context.callbacks.callbacks):
            return launch(self, job_overrides, initial_job_idx)
        import submitit

        from preempt.integrations._submitit.submitter import Submitter

        with _fatal():
            load = self.hydra_context.config_loader.load_sweep_config
            jobs = [_options(load(self.config, list(overrides))) for overrides in job_overrides]
            shared, configs = _shared_options(jobs), [resolved(options) for options in jobs]
        if self.params.get("signal_delay_s") == _LAUNCHERS_DELAY_S:
            del self.params["signal_delay_s"]
        if not self.params.get("max_num_timeout"):
            self.params["max_num_timeout"] = max(map(_timeouts, configs))
        stock = submitit.AutoExecutor

        def make(**arguments: Any) -> Any:
            vars(submitit)["AutoExecutor"] = stock
            executor = stock(**arguments)
            Submitter(executor, shared, hydra_job=self.config.hydra.job.name).install()
            return executor

        vars(submitit)["AutoExecutor"] = make
        try:
            return launch(self, job_overrides, initial_job_idx)
        except ConfigError as error:
            raise SystemExit(f"preempt: {error}") from error
        finally:
            vars(submitit)["AutoExecutor"] = stock

    return attached_launch


def _shared_options(jobs: list[dict[str, Any]]) -> dict[str, Any]:
    """What the one submission must know. Each job's own options outrank these."""
    configs = [resolved(options) for options in jobs]
    if len(signals := sorted({config.signal for config in configs})) > 1:
        raise ConfigError(f"this sweep has the signals {' and '.join(signals)}, but {_ONE_SIGNAL}")
    names = {"signal", "lead_s", "requeue", "max_requeues"} & {name for options in jobs for name in options}
    return {name: max(getattr(config, name) for config in configs) for name in names}


def _timeouts(config: Config) -> int:
    """The time limits that submitit's own handler survives. A guard has its own count."""
    if not config.requeue:
        return 0
    # A job with no guard may be starting from zero each time.
    return config.max_requeues if config.mode == "submitit" else min(_SUBMITITS_TIMEOUTS, config.max_requeues)


# One job.


def _job_environment(config: DictConfig) -> dict[str, str]:
    """What makes a `Guard()` follow the group, and find this job's own folder."""
    options = _options(config)
    chosen = Config(options)
    inherited = json.loads(os.environ.get(ATTACHED_ENV, "{}"))
    env = {run_dir.CWD_ENV: config.hydra.runtime.cwd}
    if "signal" in options and "signal" not in inherited:
        env["PREEMPT_SIGNAL"] = options.pop("signal")  # We have not asked Slurm for it, so code may differ.
    env.update(as_attached({**inherited, **options}))
    number = OmegaConf.select(config, "hydra.job.num")
    if number is not None:
        env[run_dir.SWEEP_ENV] = f"{_notes(config).get('sweep', '')}/{number}"
        if _waiting_task() is None:  # The jobs share a process, or at least a Slurm job.
            env[run_dir.SCOPE_ENV] = f"{os.environ.get(run_dir.SCOPE_ENV, '')}{number}."
        if chosen.dir or chosen.name:
            env[run_dir.PART_ENV] = _part(config, number)
    if (root := _notes(config).get(f"root {number}")) and likely_rank() == 0:
        env[run_dir.ROOT_ENV] = root
    return env


def _part(config: DictConfig, number: int) -> str:
    """The swept values that `dir` and `name` leave out. The job's number would change with the sweep."""
    notes, key = _notes(config), _group(config)[0]
    sources = _sources(config, f"{key}.dir", f"{key}.name")
    if sources & _PER_JOB:
        return ""
    told = {*notes.get("fixed", ()), *sources}
    overrides = _parse(_unresolved(config.hydra.overrides.task))
    swept = [each for each in overrides if each.key_or_group not in told]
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


def _warn_of_a_dated_dir(config: DictConfig) -> None:
    sources = _sources(config, f"{_group(config)[0]}.dir")
    if "hydra.runtime.output_dir" in sources:
        sources |= _sources(config, "hydra.sweep.dir" if run_dir.SWEEP_ENV in os.environ else "hydra.run.dir")
    if "now" in sources and likely_rank() == 0 and run_dir.job_folder(Job.current()):
        log.warning(
            "dir=%s has the time in it, so a requeued job would not find its checkpoints. Leave dir unset, "
            "and set hydra.run.dir=${preempt:run_dir} to keep them beside Hydra's output.",
            Config().dir,
        )


def resolve(what: str, node: Any, root: DictConfig) -> str:
    if what != "run_dir":
        raise ConfigError(f"${{preempt:{what}}} is not known. Did you mean ${{preempt:run_dir}}?")
    if node._get_full_key("") != "hydra.sweep.dir":
        return _run_dir(root if "hydra" in root or Hooks.running is None else Hooks.running)
    notes = _notes(root)
    if "sweep_dir" not in notes:
        folder = Config(_options(root)).dir or run_dir.job_folder(Job.current())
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
            options, job = Config(_options(config)), Job.current()
            name = run_dir.derived_name(f"{os.environ.get(run_dir.SCOPE_ENV, '')}0")
            where = run_dir.locate(options, job, name)
            if where is None:
                root = notes[f"root {number}"] = str(run_dir.new_folder(run_dir.script()))
                with environment({run_dir.ROOT_ENV: root}):
                    where = run_dir.locate(options, job, name)
        assert where is not None
        notes[key] = str(where.dir)
    return str(notes[key])
