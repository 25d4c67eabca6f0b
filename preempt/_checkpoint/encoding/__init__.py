"""Turns a state into values that a checkpoint can store, and that can be loaded without running code.

A script's state may hold sets, NumPy arrays, dataclasses and much else. An ordinary pickle could store all of
that, but loading it can run any code. So we take each such value apart into numbers, texts, lists, dicts and
tensors, and put it together again from a fixed table.

This code runs for every value of a state at each save and load. Its inner functions are long on purpose,
because each further call would slow down a state with many small values.

Read in this order:

- `tree.py` has the helpers for nested dicts, lists and tuples.
- `codec.py` encodes and decodes a whole state.
- `values.py` has the table of the types that we can take apart.
- `packing.py` makes a single leaf of a long container, such as a replay buffer.
- `safe_pickle.py` has the restricted pickles that packing and the index of a file use.
- `digests.py` hashes values and tensors.
"""
