"""Job scripts in the shapes that people write. `{timeout}` is a time that ends before the job's limit."""

from collections import namedtuple

Shape = namedtuple("Shape", "options body ranks can_be_mended", defaults=[1, True])
TRAIN = "python train.py"
REQUEUE = "scontrol requeue $SLURM_JOB_ID"
SUCCESSOR = "sbatch --dependency=afterany:$SLURM_JOB_ID job.sbatch"

FILES = {
    "wrapper.sh": f"#!/bin/bash\necho starting\n{TRAIN}\necho ended\n",
    "execs.sh": f"#!/bin/bash\nexport LEVEL=1\nexec {TRAIN}\n",
    "site-launch": "#!/usr/bin/perl\nexit(system(@ARGV) >> 8);\n",
}

SHAPES = {
    "recipe": Shape("--signal=USR2@60", f"srun preempt run -- {TRAIN}"),
    "srun": Shape("--signal=USR2@60 --nodes=2", f"srun {TRAIN}", 2),
    "srun, no signal": Shape("", f"srun {TRAIN}"),
    "no srun": Shape("", f"{TRAIN} > train.log\necho done"),
    "no srun, tasks for cores": Shape("--ntasks=2", TRAIN),
    "no srun, two nodes": Shape("--nodes=2", TRAIN),
    "exec": Shape("--signal=B:USR2@60", f"exec {TRAIN}"),
    "supervisor above srun": Shape("--signal=B:USR2@60", f"exec preempt run -- srun {TRAIN}"),
    "signal to the shell": Shape("--signal=B:USR2@60", f"srun {TRAIN}"),
    "signal that ends": Shape("--signal=TERM@60", f"srun {TRAIN}"),
    "other signal": Shape("--signal=USR1@60", f"srun {TRAIN} 2>&1 | tee train.log"),
    "no requeue": Shape("--signal=USR2@60 --no-requeue", f"srun {TRAIN}"),
    "wrapper that stays": Shape("--signal=USR2@60", "srun bash wrapper.sh"),
    "wrapper that execs": Shape("--signal=USR2@60", "srun ./execs.sh"),
    "launch in a variable": Shape("", f'RUN="srun -l"\n$RUN {TRAIN}'),
    "supervisor above srun, no exec": Shape("--signal=USR2@60", f"preempt run -- srun {TRAIN}"),
    "exec srun": Shape("--signal=B:USR2@60", f"exec srun {TRAIN}"),
    "background": Shape("--signal=USR2@60", f"srun {TRAIN} &\nwait $!"),
    "shell with a branch": Shape("--signal=USR2@60", f"srun bash -c 'if true; then {TRAIN}; fi'"),
    "torchrun": Shape(
        "--signal=USR2@60",
        "srun torchrun --master-addr 127.0.0.1 --master-port $PORT --nproc-per-node 2 train.py",
        2,
    ),
    "chain": Shape("--signal=USR2@60 --array=1-2%1 --no-requeue", f"srun preempt run --chain -- {TRAIN}"),
}

NOT_FOLLOWED = {
    "unknown wrapper": ("--signal=USR2@60", f"srun ./site-launch {TRAIN}"),
    "shell with a trap": ("--signal=USR2@60", f"srun bash -c 'trap date USR2 TERM; {TRAIN}'"),
    "trap requeues on TERM": (
        "--signal=B:TERM@60",
        f"trap '{REQUEUE}; exit 1' USR1 TERM\nsrun {TRAIN} &\nwait",
    ),
    "requeues on any failure": ("", f"srun {TRAIN} || {REQUEUE}"),
    "timeout above srun": ("", f"timeout {{timeout}} srun {TRAIN}\nif [ $? -eq 124 ]; then {SUCCESSOR}; fi"),
    "successor first": ("--signal=USR2@60", f"[ -e done ] && exit 0\n{SUCCESSOR}\nsrun {TRAIN}"),
}
SHAPES |= {name: Shape(*parts, can_be_mended=False) for name, parts in NOT_FOLLOWED.items()}
