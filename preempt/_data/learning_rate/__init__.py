"""Keeps the learning rate right when a resumed run has another number of steps.

That happens if the run goes on with other ranks, another batch size or more epochs. Read `schedules` first.
It decides whether each scheduler stays as it is, moves to a new place, or is refused. `scheduler` does the
moving.
"""
