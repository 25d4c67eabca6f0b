"""The batch scripts of a combined trial."""

import shlex
import sys
from pathlib import Path

from benchmarks.chaos import wire

CHILD_NODE = "n4"
"""The parent job never gets this node, so no preemption reaches a child job."""
_TELL = shlex.join([sys.executable, "-I", "-S", wire.__file__])
_CHILD = shlex.quote(str(Path(__file__).with_name("child.py")))
# Only the training is warm. A supervisor is the real task, and so gets Slurm's signals as it would anywhere.
_WARM = (
    "sh -c 'CHAOS_TASK_PID=$SLURM_TASK_PID TESTS_WARM_TASKS=$CHAOS_WARM_TASKS SLURM_TASK_PID=$$ "
    """exec python "$@"' sh"""
)


def parent(plan):
    """The same command line for each fold. It tells the injector of each start, and of each exit code."""
    flags = [f"--retry={plan['retries']}"] * bool(plan["retries"]) + ["--chain"] * bool(plan["chain"])
    supervisor = ["preempt", "run", *flags, "--"] * (plan["launch"] == "srun preempt run")
    return f"""#!/bin/bash
export MASTER_PORT=$({_TELL} news=start)
PATH="$PWD/disk/bin:$PATH"
for fold in {" ".join(map(str, range(plan["folds"])))}; do
    CHAOS_FOLD=$fold {" ".join(["srun", *supervisor, "python" if plan["cold"] else _WARM])} "$@"
    code=$?
    {_TELL} news=exit fold=$fold code=$code
    [ $code = 0 ] || exit $code
done
"""


def child(plan, folder):
    """`plan` is the child's. The job keeps all that it inherits, except for what a user would set anew."""
    files = shlex.quote(str(folder / f"child-{plan['fold']}"))
    wait = f"until [ -e {files}.go ]; do sleep 0.5; done\n" * plan["starts_late"]
    return f"""#!/bin/bash
#SBATCH --job-name=child --nodes=1 --ntasks=1 --nodelist={CHILD_NODE} --time=60
#SBATCH --open-mode=append --output={files}.out
unset TESTS_WARM_TASKS
export CHAOS_FOLD={plan["fold"]} MASTER_PORT={plan["port"]}
{wait}srun {"preempt run -- " * plan["supervised"]}{_WARM} {_CHILD} {files}
"""
