"""Small data sets of litdata and of MosaicML's streaming, on the local disk."""

import importlib.util
import random
import sys
import types

import torch
from torch.utils.data import DataLoader

SAMPLES, BATCH = 30, 4


def is_installed(name):
    return importlib.util.find_spec(name) is not None


def package(name):
    if name == "litdata":
        import litdata

        return litdata
    for part in ("multimodal", "text", "vision"):  # These need torchvision, and no test uses them.
        sys.modules.setdefault(f"streaming.{part}", types.ModuleType(part))
    import streaming

    return streaming


def write(name, folder):
    if name == "litdata":
        cache = package(name).streaming.Cache(folder, chunk_size=5)
        for number in range(SAMPLES):
            cache[number] = {"number": number}
        cache.done()
        cache.merge()
    else:
        with package(name).MDSWriter(out=folder, columns={"number": "int"}) as writer:
            for number in range(SAMPLES):
                writer.write({"number": number})


class Collate:
    """Augments each sample, and writes a dot for it into a file, also from a worker."""

    def __init__(self, reads):
        self.reads = reads

    def __call__(self, samples):
        with open(self.reads, "a") as file:
            file.write("." * len(samples))
        return torch.tensor([each["number"] + random.random() / 2 for each in samples], dtype=torch.float64)


def loader(name, folder, *, own, reads, **options):
    """The package's `own` loader, or else torch's."""
    library = package(name)
    if name == "litdata":
        dataset = library.StreamingDataset(folder, shuffle=True)
    else:
        dataset = library.StreamingDataset(
            local=folder, shuffle=True, batch_size=BATCH, num_canonical_nodes=2
        )
    kind = library.StreamingDataLoader if own else DataLoader
    return kind(dataset, batch_size=BATCH, collate_fn=Collate(reads), **options)
