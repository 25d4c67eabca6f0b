"""The `preempt` command, and the tools behind its larger subcommands.

Nothing here runs in an ordinary training. Read the packages in this order:

1. `cli` parses the command line and prints the reports. It has one module for each subcommand.
2. `doctor` checks an sbatch script without running it.
3. `drill` runs a user's script with and without stops, and compares the two runs.
4. `demo` is a drill of a small training script of ours.
5. `selftest` runs that same training as real jobs on the user's cluster.
"""
