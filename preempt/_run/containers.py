"""Refuses a run whose folder lies on a container's own disk, where it would be gone after a requeue."""

from __future__ import annotations

from pathlib import Path

import psutil

from preempt._base import process_info
from preempt._base.launch_context import RunContext
from preempt._base.scheduler import Job
from preempt._base.threads import Timebox
from preempt._job.state import channel, run_dir
from preempt._job.state.run_dir import RunDir
from preempt.errors import PreemptError


def refuse_a_temporary_disk(where: RunDir, job: Job | None) -> None:
    """A container that hides the submit folder may offer a temporary one under the same name."""
    supervisors_folder = Path(channel.folder_of_supervisor() or "")
    is_in_a_container = RunContext.current().mounts not in ("", process_info.mounts())
    if job is None or not is_in_a_container or run_dir.slurm_folder(job) != supervisors_folder.parent:
        return
    if Timebox().run(supervisors_folder.exists) is False and (
        where.in_job_folder or _is_temporary(where.dir)
    ):
        raise PreemptError(
            f"this process does not see the submit folder {job.submit_dir}, so its run in {where.dir} would "
            "be gone after a requeue. Bind that folder into the container, or set dir to one that is bound."
        )


def _is_temporary(folder: Path) -> bool:
    mounts = [each for each in psutil.disk_partitions(all=True) if folder.is_relative_to(each.mountpoint)]
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return innermost is not None and innermost.fstype in ("tmpfs", "ramfs", "overlay")
