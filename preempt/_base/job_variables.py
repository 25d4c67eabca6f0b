"""Tells whether our environment variables are meant for this Slurm job.

A job inherits the variables of the job that submits it. Ours would then send the new job to the old job's
folder. So whoever sets our variables also notes the id of its own job, and we compare that id with this
job's.

The start-up hook of `preempt run` loads this file by its path, in Python 3.8 and later. So it imports nothing
of ours.
"""

import os

OWNER_ENV = "_PREEMPT_JOB"
"""Holds the id of the job in which our variables were set. It is empty if they were set outside a job."""


def belong_to_another_job() -> bool:
    """Whether our variables were set for another job, so that this one has only inherited them."""
    owner = os.environ.get(OWNER_ENV)
    this_job = os.environ.get("SLURM_JOB_ID")
    if owner is None or this_job is None or this_job == owner:
        return False
    if not owner:
        # On a login node, `preempt run -- srun` makes a job that is still the supervised command. Only a job
        # that was submitted with sbatch is a separate one.
        return os.environ.get("ENVIRONMENT") == "BATCH"
    # Each component of a heterogeneous job has an id of its own, but together they are one job.
    components = {value for name, value in os.environ.items() if name.startswith("SLURM_JOB_ID_HET_GROUP_")}
    are_parts_of_one_job = owner in components and this_job in components
    return not are_parts_of_one_job
