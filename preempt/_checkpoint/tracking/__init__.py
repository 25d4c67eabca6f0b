"""The objects that a script gives to `resume()`, and how each kind of them gives its state and takes it back.

Each object gets a handler. Saving and loading talk only to handlers, so all knowledge of DDP, optimizers and
frameworks is here. To support another kind of object, derive a handler from `Stateful`, and choose it in
`tracked.py`.

Read in this order:

- `tracked.py` holds the objects by name, and chooses their handlers.
- `handlers.py` has the base class `Stateful`, and the handler for modules.
- `optimizers.py` has the handlers for optimizers, also for ZeRO.
- `dicts.py` has the handler for dicts, which it refills in place.
- `aliasing.py` tells which live tensors and containers a load may write into.
- `fsdp1.py`, `accelerator.py` and `deepspeed_engine.py` have the handlers for those libraries.
"""
