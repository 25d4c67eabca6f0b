"""Our Hydra plug-in. Hydra imports the modules of `hydra_plugins` as it starts, so users need no import.

`group` registers the config group `preempt` and the resolver `${preempt:...}`. `_schema` holds the names that
Hydra pickles. The module `_hydra` in `preempt.integrations` does the work.
"""
