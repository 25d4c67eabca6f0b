"""Saves where training stands in its data, so that a resumed run ends with the same bits as one with no stop.

The model and the optimizer are not enough for that. A resumed run must also go on at the same batch, with the
same order of samples, the same augmentation and the same dropout masks. This package saves and restores all
of those. Two words come up everywhere. A "pass" is one iteration over a loader, which is usually one epoch. A
"stream" is a dataset that has no indices, such as an `IterableDataset`.

Read it from the top down, in the order in which a request for a batch travels:

1. `loops/` runs `guard.epochs()` and `guard.batches()`, and leads a resumed script back into the right loop.
2. `cursor` is the position of one loader. The adapters for Lightning and the `Trainer` start here, since
   those frameworks have their own loops. `named_cursors` holds the cursors of one guard.
3. `passes/` has a class for each kind of loader, which finds the way back into the middle of a pass.
4. `loaders/` looks into the script's loader. It finds the `DataLoader`, the samplers and the random
   generators, seeds the workers, and knows the streams of other packages.

The rest of a resumed run's state is here:

- `rng` saves the global random generators, with the help of `python_generator`.
- `learning_rate/` keeps the schedulers right when the run has another number of steps.
- `gradients` saves an unfinished gradient accumulation.
- `ddp` makes DDP add up the gradients in the same order in every attempt.

`stored` and `plain` define the form in which a checkpoint holds all this. That form must not change.
"""

__all__: list[str] = []
