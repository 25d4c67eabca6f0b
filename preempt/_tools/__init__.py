"""The `preempt` command, and the tools behind its larger subcommands.

Start with `cli`, which parses the command line and prints the reports. It has one module for each subcommand.
The other packages do the work of the subcommands that they are named after. Those help a user to test a job
script, a training script or a cluster before a real job depends on it. No training imports them.
"""
