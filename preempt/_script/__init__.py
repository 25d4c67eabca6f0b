"""Looks into the user's script: its frames, its variables and its source. No other part of the core does.

A resumed script must go on as if it had never stopped. The user lists only the model and the optimizer, and
writes ordinary loops. So this package has to answer two questions by itself: what have the loops changed,
and where in its loops is the script? A checkpoint stores both answers. A resumed script runs from its top
again, and we lead it back to that place and give it its variables.

Read in this order:

1. `script` has the class `Script`, through which the rest of the library uses this package. Its docstring
   lists what happens from `resume()` to a save.
2. `state/` finds what the loops have changed, and stores and restores it.
3. `loops/` follows where in its loops the script is, and leads a resumed script back there.
4. `restoration` orders the steps of a resume, and uses both of these.
5. `introspection/` has the tools that all the others use to read frames, source files and objects.

Two more parts use the same tools for other purposes:

- `identity/` reads the settings and the data that tell one training from another, for its fingerprint.
- `inspection` lists the script's state for tools that compare two runs.

These words are used throughout:

- *Tracked objects* are the models, optimizers and so on that `preempt._checkpoint` saves by itself.
- The *baseline* is what the script's variables held when its loops started. A *snapshot* has all that has
  changed since.
- A *mark* is a snapshot of only the small values. It is taken at a line that a resumed script passes again.
- The *guard's loops* run over `guard.epochs` or `guard.batches`. All other loops are the script's *own*.
- A *round* is one iteration of a loop.
- A resumed script is *on its way* until it *arrives* at the place of the save.
"""

__all__: list[str] = []
