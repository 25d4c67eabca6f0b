"""Finds the key-value store of torch's default process group, and opens more connections to it.

torch makes this store in `init_process_group`, so that the ranks can find each other. We use it too, because
any thread can talk to it at any time. A collective works only if all ranks call it in the same order.
"""

from __future__ import annotations

import datetime
from typing import Any, Protocol

from preempt._torch import private_api as private
from preempt._torch.versions import new_connection


class Store(Protocol):
    """The methods of torch's store that we use. torch's own type stubs lack some of them.

    `get` and `wait` block until the keys exist. `check` tells whether they exist, and does not block.
    `add(key, 0)` is the way to read a counter.
    """

    @property
    def timeout(self) -> datetime.timedelta: ...
    def add(self, key: str, amount: int, /) -> int: ...
    def append(self, key: str, value: str, /) -> None: ...
    def check(self, keys: list[str], /) -> bool: ...
    def compare_set(self, key: str, expected: str, desired: str, /) -> bytes: ...
    def delete_key(self, key: str, /) -> bool: ...
    def get(self, key: str, /) -> bytes: ...
    def set(self, key: str, value: str, /) -> None: ...
    def set_timeout(self, timeout: datetime.timedelta, /) -> None: ...
    def wait(self, keys: list[str], timeout: datetime.timedelta, /) -> None: ...


def of_group() -> Store | None:
    """Return the default group's store, or None if it has none that we can open more connections to."""
    dist = _distributed()
    store: Store
    try:
        # The private function comes first, because not every supported torch is known to have the public one.
        if private.DEFAULT_STORE.available():
            store = private.default_store()
        else:
            store = dist.group.WORLD.get_group_store()
        can_connect = isinstance(_without_prefixes(store), dist.TCPStore | dist.FileStore)
    except (AttributeError, RuntimeError, ValueError):
        return None
    return store if can_connect else None


def connect(shared: Store, prefix: str) -> Store:
    """Open a new connection to the server of `shared`, in which all keys begin with `prefix`.

    The prefixes of `shared` are dropped, so no other user of that server may have the same `prefix`.
    """
    connection = new_connection(_without_prefixes(shared))
    prefixed: Store = _distributed().PrefixStore(prefix, connection)
    return prefixed


def _without_prefixes(store: Any) -> Any:
    while isinstance(store, _distributed().PrefixStore):
        store = store.underlying_store
    return store


def _distributed() -> Any:
    """Import `torch.distributed` only when it is needed, since `import preempt` must not import torch."""
    import torch.distributed

    return torch.distributed
