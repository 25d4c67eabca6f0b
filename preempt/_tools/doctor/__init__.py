"""`preempt doctor`: a linter for sbatch scripts.

It asks one question of each line that starts training: is `preempt run` where Slurm's signal arrives? It does
not work out what a script would do. It knows a few forms, and reports all else as not followed.

`examine` is the entry point, and works in three stages.

Reading. `source` reads the files and `directives` the `#SBATCH` lines. `grammar` parses the rest, `shell`
lists its statements, and `variables` gives their words. `reader` sorts the commands by the names in
`programs`, and makes a `Launch` of each that starts training, with the help of `wrappers`. `code` looks for
the guard in its Python. `site` asks Slurm for its settings, and `saves` finds how long earlier saves took. A
`JobPlan` holds all of this for one launch line.

Judging. `outcomes` has the table of what each kind of stop does. `checks`, `folders` and `exit_code` give the
findings.

Advising. `remedies` gives the edit of a launch line. tests/tools/doctor/truth compares the outcomes and the
edits with a real Slurm.
"""

__all__: list[str] = []
