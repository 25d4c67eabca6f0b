"""Follows where in its loops the script is, and leads a resumed script back to that place.

`guard.epochs` and `guard.batches` are generators, so they can skip ahead by themselves. But scripts also have
loops of their own, such as `for step in range(n)`, and they wrap our loops in `enumerate` or `tqdm`. These
would all begin again after a stop. This package finds them in the source, notes how far they had come, and
moves them on in the resumed script. It refuses a loop that it cannot move on.

While the script trains:

1. `route` describes the loops around one line, and says which of them can be resumed.
2. `position` gives the route of the running script, and remembers the loops that have ended.
3. `passes` counts the finished passes over a loader that a resumed script will meet again.
4. `refusals` has the errors for loops that cannot be resumed.

At a save:

5. `places` turns the route into plain data, and `notes` is the form in which a checkpoint holds it.
6. `exits` notes why the script has left its loops early, for a later job on the finished run.

In a resumed script:

7. `tracing` lets us act between two of the script's lines. A stop also uses it, to wait for the end of a
   loop's body.
8. `way_back` acts at the head of each loop, and `counts` makes `range` and the like start later.
9. `earlier_files` keeps the lines on the way from writing their files again.
"""

__all__: list[str] = []
