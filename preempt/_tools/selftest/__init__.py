"""`preempt selftest`: tests stops, requeues and exact resumes with real jobs on the user's own cluster.

Each job runs the demo's training with the drill's probe in it. The probe sends the signals and traces every
step, so the selftest can compare a stopped run with an undisturbed one, as the drill does.

1. `training` has the few constants of that training which the other modules share.
2. `plan` says which three jobs there are, and writes their batch scripts.
3. `sbatch_options` chooses the nodes, GPUs and memory that the jobs ask for.
4. `jobs` submits the jobs, follows their states, and cancels them at the end.
5. `script` is the program that the jobs run, and `free_port` chooses where its ranks meet.
6. `checks` judges the files that the jobs have left in the scratch folder.
7. `report` holds the results.
8. `selftest` does all of this in order. With no Slurm, it starts the script with the drill's runner.
"""
