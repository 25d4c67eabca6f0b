"""The loaders of the generated scripts. Each one defines `$loader`, except for the loops that have none."""

from tests.script.part import Part

NOISY_DATASET = """
    class NoisyDataset(torch.utils.data.Dataset):
        def __len__(self):
            return len(X)

        def __getitem__(self, row):
            return X[row] + 0.1 * torch.randn(4), Y[row]
"""


def no_loader(_plan, _chance):
    return Part(
        definitions="""
            def sample_batch():
                rows = torch.randint(len(X), (BATCH_SIZE,))
                return X[rows], Y[rows]
        """
    )


def batch_list(_plan, _chance):
    return Part(setup="$loader = list(zip(X.split(BATCH_SIZE), Y.split(BATCH_SIZE)))")


def shuffled(_plan, chance):
    generator = chance.choice(("", ", generator=torch.Generator().manual_seed(SEED)"))
    return Part(
        definitions=NOISY_DATASET,
        setup=f"$loader = DataLoader(NoisyDataset(), BATCH_SIZE, shuffle=True{generator})",
    )


def workers(_plan, chance):
    options = f"num_workers=1, persistent_workers={chance.choice((False, True))}"
    return Part(
        definitions=NOISY_DATASET,
        setup=f"$loader = DataLoader(NoisyDataset(), BATCH_SIZE, shuffle=True, {options})",
    )


def distributed(plan, chance):
    # The second form shows whether the guard overrides the script's own call.
    set_epoch = chance.choice(("$sampler.set_epoch(epoch)", "$sampler.set_epoch(1000 + epoch)"))
    return Part(
        setup="""
            $dataset = torch.utils.data.TensorDataset(X, Y)
            $sampler = torch.utils.data.DistributedSampler($dataset, num_replicas=1, rank=0)
            $loader = DataLoader($dataset, BATCH_SIZE, sampler=$sampler)
        """,
        epoch_top=set_epoch if plan.has_epochs else "",
    )


def stream(_plan, _chance):
    return Part(
        definitions="""
            class RowStream(torch.utils.data.IterableDataset):
                def __iter__(self):
                    rows = list(range(len(X)))
                    random.shuffle(rows)
                    for row in rows:
                        yield X[row], Y[row]
        """,
        setup="$loader = DataLoader(RowStream(), BATCH_SIZE)",
    )


def prefetching(_plan, _chance):
    wrapper = """
    class Prefetcher:
        def __init__(self, loader):
            self.loader = loader

        def __len__(self):
            return len(self.loader)

        def __iter__(self):
            batches = iter(self.loader)
            ready = next(batches)
            for upcoming in batches:
                yield ready
                ready = upcoming
            yield ready
    """
    return Part(
        definitions=NOISY_DATASET + wrapper,
        setup="$loader = Prefetcher(DataLoader(NoisyDataset(), BATCH_SIZE, shuffle=True))",
    )


def endless(_plan, _chance):
    function = """
    def forever(loader):
        while True:
            yield from loader
    """
    return Part(
        definitions=NOISY_DATASET + function,
        setup="$loader = forever(DataLoader(NoisyDataset(), BATCH_SIZE, shuffle=True))",
    )


def index_array(_plan, chance):
    """Each epoch shuffles the order of the epoch before it. The loader gives only where each batch begins."""
    setup = """
        $order = np.arange(len(X))
        $loader = range(0, len(X), BATCH_SIZE)
    """
    shuffle = "np.random.shuffle($order)"
    if chance.random() < 0.5:
        setup += "    $order_rng = np.random.default_rng(SEED)"
        shuffle = "$order_rng.shuffle($order)"
    return Part(
        setup=setup,
        epoch_top=shuffle,
        before_forward="""
            rows = $order[first : first + BATCH_SIZE]
            x, y = X[rows], Y[rows]
        """,
        results=("$order",),
    )


LOADERS = {
    None: no_loader,
    "list": batch_list,
    "shuffled": shuffled,
    "workers": workers,
    "distributed": distributed,
    "stream": stream,
    "prefetching": prefetching,
    "endless": endless,
    "index_array": index_array,
}
