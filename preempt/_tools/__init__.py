"""The `preempt` command, and the tools behind it."""
