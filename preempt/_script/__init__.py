"""The only code that looks into the user's script: its frames, its variables and its source.

It answers two questions, so that a resumed script goes on as if it had never stopped.

*What have the loops changed?* `baseline` notes what the script's variables lead to when its loops start,
and `objects` and `fingerprints` tell it how to look at each kind of thing. At a save, `changes` compares
the script with that baseline, and `encoding` turns the differences into plain data. A resumed script builds
the same baseline, and `decoding` applies the differences to it. `variables` joins these steps, and `named`
uses them for the objects that were given to `resume()`.

*Where in its loops does the script stand?* `loops` reads the loop statements from the `source`, and `route`
lists those that lead to a safe point. `way_back` leads a resumed script into them again, and `tracing` lets
us act between two of the script's lines.

`script` is the interface to all of this. `callers` tells which sweep or which lines have started a training.
"""

__all__: list[str] = []
