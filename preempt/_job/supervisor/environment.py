"""Makes the environment in which `preempt run` starts its command.

The main change is that `site/` comes first on `PYTHONPATH`. Every Python below the supervisor then runs
`site/sitecustomize.py` as it starts, and that file reads the other variables that are set here.
"""

from __future__ import annotations

import os
import signal
from collections.abc import Iterable
from pathlib import Path

from preempt._base.launch_context import SEEDS_ENV
from preempt._job.state import channel, identity
from preempt._job.state.file_names import tag
from preempt._job.state.job import current_job

_NEVER_IGNORED = (signal.SIGTERM, signal.SIGINT, signal.SIGCHLD)
"""Programs depend on these signals, so they keep their effect even if one is chosen as the warning."""


def for_command(channel_folder: Path, warning_signals: Iterable[int]) -> dict[str, str]:
    """Return the command's environment. Each Python in it will survive `warning_signals` while it imports."""
    # The user's own values win over these defaults.
    defaults = {
        # By default torchrun kills its workers 30 s after a SIGTERM, even if they are still saving.
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "86400",
        **_seed_variables(),
    }
    to_survive = [str(int(signum)) for signum in warning_signals if signum not in _NEVER_IGNORED]
    return {
        **defaults,
        **os.environ,
        "PYTHONPATH": _python_path(),
        channel.ENV: str(channel_folder),
        "_PREEMPT_SURVIVE": " ".join(to_survive),
        # The command inherits none of the signals that the start-up hook has ignored in this supervisor.
        "_PREEMPT_IGNORED": "",
    }


def _python_path() -> str:
    """Return the user's `PYTHONPATH` with `site/` in front, and only there."""
    site = str(Path(__file__).with_name("site"))
    users_path = os.environ.get("PYTHONPATH")
    # An empty entry means the working folder, but an empty variable has no entry at all.
    entries = users_path.split(os.pathsep) if users_path else []
    other_entries = [entry for entry in entries if entry != site]
    return os.pathsep.join([site, *other_entries])


def _seed_variables() -> dict[str, str]:
    """Return the variables that give the same random state to each start of a job that can have several."""
    job = current_job()
    if identity.job_folder(job) is None:
        return {}
    # The order of a set of strings depends on this seed, and so may a vocabulary or a list of classes.
    hash_seed = int(tag(str(identity.job_key(job))), 16)
    return {SEEDS_ENV: "1", "PYTHONHASHSEED": str(hash_seed)}
