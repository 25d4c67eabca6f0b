"""Refuses a run whose folder lies on a container's own disk, where it would be gone after a requeue.

A container that does not bind the job's submit folder may still offer an empty, temporary folder under the
same path. Every save would then succeed, and the requeued job would find nothing. We notice this because the
supervisor runs outside the container, and has made a folder of its own within the real submit folder.
"""

from __future__ import annotations

from pathlib import Path

import psutil

from preempt._base import process_info
from preempt._base.launch_context import RunContext
from preempt._base.scheduler import Job
from preempt._base.threads import Timebox
from preempt._job.state import channel, identity
from preempt._run.run_dir import RunDir
from preempt.errors import PreemptError


def refuse_a_temporary_disk(where: RunDir, job: Job | None) -> None:
    """Raise `PreemptError` if this process is in a container in which the folder `where` would not last."""
    if job is None or not _container_hides_submit_folder(job):
        return
    if where.in_job_folder or _is_on_a_temporary_disk(where.dir):
        raise PreemptError(
            f"this process does not see the submit folder {job.submit_dir}, so its run in {where.dir} would "
            "be gone after a requeue. Bind that folder into the container, or set dir to one that is bound."
        )


def _container_hides_submit_folder(job: Job) -> bool:
    is_in_a_container = RunContext.current().mounts not in ("", process_info.mounts())
    if not is_in_a_container:
        return False
    supervisors_folder = Path(channel.folder_of_supervisor() or "")
    if supervisors_folder.parent != identity.slurm_folder(job):
        return False  # The supervisor's folder is elsewhere, so it says nothing about the submit folder.
    # The result is None if the file system is stalled, and that proves nothing either.
    return Timebox().run(supervisors_folder.exists) is False


def _is_on_a_temporary_disk(folder: Path) -> bool:
    mounts = [each for each in psutil.disk_partitions(all=True) if folder.is_relative_to(each.mountpoint)]
    if not mounts:
        return False
    # Of two mounts at one place, the later one hides the earlier one. So we search from the end.
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint))
    return innermost.fstype in ("tmpfs", "ramfs", "overlay")
