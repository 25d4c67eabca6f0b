"""Lets DeepSpeed run on CPUs and Gloo. Jobs import this, so it imports no framework of its own accord."""

import importlib
import os
import sys


def deepspeed_on_cpus(me=None):
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_SIZE="2", TORCH_COMPILE_DISABLE="1")
    importlib.import_module("deepspeed")
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # It would need a compiler.
