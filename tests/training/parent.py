"""Runs a packed function on two ranks of `preempt.spawn`. They need no torch, and so start quickly."""

import sys

import preempt
from tests.support.processes import unpack


def work(rank, packed):
    unpack(packed)(rank)


if __name__ == "__main__":
    preempt.spawn(work, (sys.argv[1],), nprocs=2)
