"""The only code of the core that looks into the user's script: its frames, its variables and its source.

It answers two questions, so that a resumed script goes on as if it had never stopped. `script` is the
interface to both, and `restoration` orders the steps of a resume.

*What have the loops changed?* `search` begins from the `scopes` of the script's `frames`. `baseline` notes
what they lead to when the loops start, and `objects`, `fingerprints` and `rules` say how to look at each
thing. At a save, `changes` compares the script with that baseline, and `encoding` turns the differences into
plain data. A resumed script builds the same baseline, and `decoding` applies the differences to it.
`variables` joins these steps. `given` and `loaded` use them for the objects that were given to `resume()`.
`derived` adds what the script has worked out from its first weights. `renames` and `structure` refuse the
changes that a checkpoint could not follow.

*Where in its loops does the script stand?* `loops` and `liveness` read the `source`. `position` follows the
running script, and gives the `route` of loops around a safe point. `refusals` rejects some routes, and
`places` describes the others in a checkpoint's `notes`. `way_back` leads a resumed script into them again,
with `counts` for `range` and its like, and `passes` counts the empty loops that it will meet. `tracing` lets
us act between two of the script's lines, and `earlier_files` keeps them from writing their files again.

The other modules serve other parts of the library. `settings`, `data_summary` and `trials` supply the parts
of a fingerprint, `data` looks into the generators around a loader, and `inspection` lists the state for
tools.
"""

__all__: list[str] = []
