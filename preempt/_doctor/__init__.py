"""`preempt doctor`: reads an sbatch script and the cluster's settings, and predicts what a stop would do.

`examine` is the entry point. `source` reads the file, `directives` its `#SBATCH` lines, and `shell` its
commands. `launch` picks the commands that start training. `site` asks Slurm for its settings, and `saves`
finds how long earlier saves took. A `JobPlan` holds all of this for one launch line, and predicts each event
with `signal_path`. `checks` turns a plan into findings, each with the edit that fixes it.
"""

__all__: list[str] = []
