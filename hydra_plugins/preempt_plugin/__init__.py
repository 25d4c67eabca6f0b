"""Hydra finds the `preempt` group here."""
