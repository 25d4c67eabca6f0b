"""Job scripts in the shapes that people write. `{timeout}` is a time that ends before the job's limit."""

from collections import namedtuple

Shape = namedtuple("Shape", "options body ranks", defaults=[1])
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
    "no srun, tasks for cores": Shape("--ntasks=2", f"{TRAIN}\necho done"),
    "no srun, two nodes": Shape("--nodes=2", TRAIN),
    "exec": Shape("--signal=B:USR2@60", f"exec {TRAIN}"),
    "supervisor above srun": Shape("--signal=B:USR2@60", f"exec preempt run -- srun {TRAIN}"),
    "signal to the shell": Shape("--signal=B:USR2@60", f"srun {TRAIN}"),
    "signal that ends": Shape("--signal=TERM@60", f"srun {TRAIN}"),
    "other signal": Shape("--signal=USR1@60", f"srun {TRAIN} 2>&1 | tee train.log"),
    "no requeue": Shape("--signal=USR2@60 --no-requeue", f"srun {TRAIN}"),
    "wrapper that stays": Shape("--signal=USR2@60", "srun bash wrapper.sh"),
    "wrapper that execs": Shape("--signal=USR2@60", "srun ./execs.sh"),
    "unknown wrapper": Shape("--signal=USR2@60", f"srun ./site-launch {TRAIN}"),
    "shell with a branch": Shape("--signal=USR2@60", f"srun bash -c 'if true; then {TRAIN}; fi'"),
    "shell with a trap": Shape("--signal=USR2@60", f"srun bash -c 'trap date USR2 TERM; {TRAIN}'"),
    "torchrun": Shape(
        "--signal=USR2@60",
        "srun torchrun --master-addr 127.0.0.1 --master-port $PORT --nproc-per-node 2 train.py",
        2,
    ),
    "trap requeues on TERM": Shape(
        "--signal=B:TERM@60", f"trap '{REQUEUE}; exit 1' USR1 TERM\nsrun {TRAIN} &\nwait"
    ),
    "trap function": Shape(
        "--signal=B:USR1@60",
        f'on() {{\n  if [ "$1" = TERM ]; then echo passed over; else {REQUEUE}; fi\n}}\n'
        f"trap 'on USR1' USR1\ntrap 'on TERM' TERM\nsrun {TRAIN} &\nwait $!",
    ),
    "trap requeues, no srun": Shape("--signal=B:USR1@60", f"trap '{REQUEUE}; exit' USR1\n{TRAIN} &\nwait"),
    "trap only exits": Shape("--signal=B:USR1@60", f"trap 'echo late; exit 2' USR1\nsrun {TRAIN} &\nwait"),
    "trap forwards": Shape(
        "--signal=B:USR2@60",
        f"trap 'kill -USR2 $pid; wait $pid' USR2\ntrap 'kill $pid; wait $pid' TERM\n"
        f"{TRAIN} &\npid=$!\nwait $pid",
    ),
    "trap forwards, no wait": Shape("--signal=B:USR2@60", f"trap 'kill -USR2 $!' USR2\nsrun {TRAIN} &\nwait"),
    "trap kills srun": Shape("--signal=USR2@60", f"trap 'kill $!; wait' TERM\nsrun {TRAIN} &\nwait $!"),
    "trap is held": Shape("--signal=B:USR1@60", f"trap '{REQUEUE}' SIGUSR1\nsrun {TRAIN}"),
    "trap resubmits": Shape(
        "--signal=B:USR1@60 --no-requeue", f"trap '{SUCCESSOR}' USR1\nsrun {TRAIN} &\nwait\nwait"
    ),
    "trap submits on TERM": Shape(
        "--signal=B:TERM@60",
        f"again() {{\n  {SUCCESSOR}\n  exit 0\n}}\ntrap again TERM\nsrun {TRAIN} &\nwait",
    ),
    "hidden 124": Shape(
        "", f"timeout {{timeout}} srun {TRAIN}\necho ended\nif [ $? -eq 124 ]; then {REQUEUE}; fi"
    ),
    "requeues on any failure": Shape("", f"srun {TRAIN} || {REQUEUE}"),
    "timeout above srun": Shape(
        "", f"timeout {{timeout}} srun {TRAIN}\nif [ $? -eq 124 ]; then {SUCCESSOR}; fi"
    ),
    "timeout, no srun": Shape(
        "", f"timeout {{timeout}} {TRAIN}\ncode=$?\ncase $code in\n  124) {REQUEUE} ;;\nesac\nexit $code"
    ),
    "timeout alone": Shape("--signal=USR2@30", f"srun timeout {{timeout}} {TRAIN}"),
    "resubmits on 75": Shape(
        "--signal=USR2@60 --no-requeue",
        f"srun {TRAIN}\ncode=$?\n[[ $code == 75 ]] && {SUCCESSOR}\nexit $code",
    ),
    "successor first": Shape("--signal=USR2@60", f"[ -e done ] && exit 0\n{SUCCESSOR}\nsrun {TRAIN}"),
    "array in turn": Shape("--array=1-2%1 --no-requeue", f"srun {TRAIN}"),
}
