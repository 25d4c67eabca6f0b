"""Writes a checkpoint's files durably and with checksums, and manages the checkpoint folders of a run.

A save writes all files into a staging folder, and hashes their bytes on the way. The manifest then lists the
files with their checksums, and one rename makes the folder a checkpoint. So a kill never leaves half a
checkpoint, and a resume notices any later damage.

Read in this order:

- `manifest.py` has the manifest, and the names of our files.
- `folders.py` finds, commits and prunes the folders.
- `files.py` writes the files, and computes their checksums.
- `hard_links.py` lets a checkpoint share an unchanged file with the one before it.
- `copy_buffer.py` has the memory that holds the files during a background save.
- `transfer.py` moves bytes between a GPU and a file.
- `torch_save_parts.py` produces the file of `torch.save` without copying the tensors.
- `trust.py` decides whether a checkpoint's pickles may be loaded.
"""
