"""The ways back into the middle of a pass over a loader.

A `Cursor` makes one `Pass` for each iteration over its loader. Which class it takes depends on the loader,
because the cheapest way to skip the batches that were done depends on it too. In reading order:

1. `base_pass` has what all the classes share.
2. `source` runs an iterator again from the same random state. Every pass reads from a `Source`.
3. `map_pass` is for a map-style `DataLoader`. It runs only the sampler, and loads no skipped sample.
4. `stream_pass` is for a stream or any other iterable. It loads the stream's state, or reads the pass again.
5. `lookahead_pass` is for a stream behind Accelerate's loader, which is always one batch ahead.
6. `counted_pass` is for the streams of litdata and MosaicML, which must be told how many samples were used.
7. `wrapped_pass` is for an iterable with a `DataLoader` inside, such as a prefetcher. `followed_wrapper`
   watches that iterable for it.
"""
