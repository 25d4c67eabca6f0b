"""What we know about the script's loaders, and how we reach into them.

The script builds its loaders as it always has, so we must find out for ourselves what decides their order of
samples and their random numbers. In reading order:

1. `loader_adapter` finds the `DataLoader` inside a loader, and makes its iterator.
2. `loader_checks` tells the user if a loader cannot be resumed exactly.
3. `parts` finds the objects that a loader is made of, and `owned` saves their generators and counters.
4. `set_epoch` calls `set_epoch` on those parts, unless the script does.
5. `seeds` seeds the workers.
6. `other_loaders` keeps the loaders that have no cursor, such as those for validation, from disturbing a run.
7. `wrappers` looks into the iterables that a script puts around a `DataLoader`.

Three modules hold what we know about other packages, which they never import. `datasets_streams` is for
Hugging Face `datasets`, `counted_streams` for litdata and MosaicML, and `webdataset_stages` for WebDataset.
"""
