"""`preempt doctor`: a linter for sbatch scripts.

The doctor asks one main question of each line that starts training: is `preempt run` the process at which
Slurm's signals arrive? We call such a line a launch line. The doctor runs nothing, and does not work out all
that a script would do. It knows a few common forms, and reports everything else as "not followed". So it may
fail to judge a good script, but it should not call a bad one safe.

`examine` is the entry point, and `report` has the values that it returns. It works in three stages.

1. It reads the script and its surroundings.

   - `source` loads the script, and `files` finds the other files that the script names.
   - `directives` reads the `#SBATCH` lines. `slurm_options` parses single options of sbatch and srun.
   - `grammar` parses the shell code, `shell` lists its statements, and `variables` expands their words.
   - `reader` goes through the commands, which it knows by the names in `programs`. With the help of
     `wrappers`, it describes each launch line by a `Launch`, from `launch`.
   - `training_code` looks for the guard in the training's Python files.
   - `cluster` asks Slurm for its settings, and `saves` finds out how long earlier saves took.
   - `plan` has `JobPlan`, which holds all of this for one launch line.

2. It judges each plan.

   - `outcomes` predicts what preemption, the time limit and scancel do to the job.
   - `checks`, `folders` and `exit_code` give the findings.

3. It advises.

   - `fixes` works out the edit for a launch line.
   - `facts` sums up what the doctor has read, for the top of the report.

The tests in tests/tools/doctor/truth compare the outcomes and the edits with what a real Slurm does.
"""

__all__: list[str] = []
