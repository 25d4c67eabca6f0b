"""Hits jobs with seeded random faults, and checks that each still ends with the same bits."""
