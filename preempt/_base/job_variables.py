"""Tells whether our environment variables are meant for this Slurm job.

A job inherits the variables of the job that submits it. So whoever sets ours also notes its own job's id.

`_job/supervisor/site/sitecustomize.py` loads this file by its path, so it imports nothing of ours.
"""

import os

OWNER_ENV = "_PREEMPT_JOB"


def are_another_jobs() -> bool:
    owner, this_job = os.environ.get(OWNER_ENV), os.environ.get("SLURM_JOB_ID")
    if owner is None or this_job in (None, owner):
        return False
    if not owner:  # On a login node, `preempt run -- srun` makes a job that is still its command.
        return os.environ.get("ENVIRONMENT") == "BATCH"
    # Each component of a heterogeneous job has an id of its own.
    components = {value for name, value in os.environ.items() if name.startswith("SLURM_JOB_ID_HET_GROUP_")}
    return not {owner, this_job} <= components
