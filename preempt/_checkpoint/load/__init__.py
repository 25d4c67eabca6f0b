"""Loads a checkpoint: into the live objects at a resume, or outside a training for `preempt.load`.

The checksums of all files are verified before anything is loaded. A resume then checks on all ranks that the
saved state fits the objects, so that a checkpoint which does not fit changes nothing.

Read in this order:

- `loading.py` fills the tracked objects at a resume.
- `comparison.py` checks afterwards that each object has the saved state.
- `repair.py` writes a damaged file of frozen weights again, from the script's own weights.
- `reading.py` has `preempt.load`.
- `export.py` has the work of `preempt export`.
"""
