"""Reads the running script: its frames, its objects and its source files. All else here builds on this.

Two rules hold here. We run none of the user's code, since even reading a property may draw a random number or
load a dataset. And we keep none of the user's tensors alive for longer than the script does.

Read in this order:

1. `frames` tells the user's frames from those of libraries, and reads and writes their variables. It hides
   the differences between Python 3.10 and 3.13.
2. `objects` sorts any object into a category, and reads and writes what it holds.
3. `source` parses a source file, and answers questions about the names in it.
4. `syntax` describes one function of such a file, and its loops.
5. `liveness` finds the variables of a function that a later line may still read.
6. `scopes` joins a frame and its source into a set of variables that can be saved.

`data` stands apart. It looks into generators and datasets for `preempt._data`.
"""

__all__: list[str] = []
