"""`preempt doctor`: reads an sbatch script and the cluster's settings, and predicts what a stop would do.

`examine` is the entry point, and works in three stages.

Reading. `source` reads the file, `directives` its `#SBATCH` lines, `shell` its commands, and `syntax` how
they nest. `launch` picks the commands that start training, and `code` reads the guard's options from their
Python. `site` asks Slurm for its settings, and `saves` finds how long earlier saves took. A `JobPlan` holds
all of this for one launch line.

Predicting. `forecast` lists what can happen to the job. `interpreter` follows the script through each of
these, with `conditions` for its tests, `job_model` for Slurm and the guard, and `signal_path` for the
processes between them.

Advising. `checks`, `shell_checks` and `own_handling` turn a forecast into findings, with edits from
`remedies`. tests/doctor/truth holds the predictions and the edits against the real Slurm.
"""

__all__: list[str] = []
