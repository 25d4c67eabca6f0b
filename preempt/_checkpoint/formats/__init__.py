"""The layout of an encoded state in a checkpoint's files, and the file formats of other libraries.

Opening a file never reads the data of its dense tensors. It gives a `StoredTensor` for each, which has the
shape and the dtype, and knows where the data is. So a resume can check that a checkpoint fits before it
changes anything, and can then read each tensor straight into the live one.

Read in this order:

- `archive.py` writes and opens our own files, which are those of format 2.
- `stored.py` has `StoredTensor`, and reads its data.
- `sharded.py` stores DTensors in pieces, and fills tensors of any sharding from them.
- `contents.py` finds an object's state among the files of all ranks.
- `format1.py` opens the files of `torch.save` and `torch.distributed.checkpoint`, as in format 1.
- `lightning_file.py` writes Lightning's file, and keeps its frozen weights apart.
- `framework_weights.py` finds the weights in the files of Lightning, the Trainer and Accelerate.
- `safetensors_files.py` writes the safetensors format.
"""
