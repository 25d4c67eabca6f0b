"""Finds what the script's loops have changed, stores it, and puts it back in a resumed script.

Saving every variable would copy the dataset into each checkpoint, and would undo a new `--epochs`. So we note
what the variables hold when the loops start, and save only the differences from that baseline. A resumed
script builds the same objects again and takes its own baseline, and we apply the differences to that.

Begin with `variables`, which joins these steps:

1. `baseline` notes each object that the variables lead to. `rules` says what to leave out, and `checksums`
   gives a short value for each array.
2. `changes` compares the script with the baseline.
3. `encoding` turns the changes into plain data, in the format that `snapshot` describes. It asks `iterators`
   whether an iterator would lose its position.
4. `decoding` applies a snapshot to a resumed script.

Three modules use a `Variables`, each for other objects:

- `search` is for the script's variables. `derived` adds the values that come from the first weights.
- `given` is for the arguments of `resume()` that have no `state_dict`.
- `loaded` undoes what a resumed script does to its tracked objects before it is back.

`made_data` saves the data inside the loaders that the loops have made, which a snapshot leaves out.

`renames` and `structure` refuse the changes to a script that a checkpoint could not follow.
"""

__all__: list[str] = []
