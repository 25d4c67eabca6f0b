"""Checks a loader before its first pass, and tells the user what would keep it from resuming exactly."""

from __future__ import annotations

import logging

from preempt._base.log import log
from preempt._base.this_rank import rank_and_size
from preempt._data.loaders import webdataset_stages
from preempt._data.loaders.loader_adapter import LoaderAdapter
from preempt.errors import ConfigError


class LoaderLog:
    """Logs messages about one loader. Each message gets the loader's name, and is logged only once."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._logged: set[str] = set()

    def info(self, text: str) -> None:
        """Log a note, on rank 0 only."""
        if rank_and_size()[0] == 0:
            self._log_once(logging.INFO, text)

    def warning(self, text: str) -> None:
        """Warn on this rank, of something that the other ranks may not have seen."""
        self._log_once(logging.WARNING, text)

    def warning_on_rank_0(self, text: str) -> None:
        """Warn of something that all ranks see, because they all have the same kind of loader."""
        if rank_and_size()[0] == 0:
            self._log_once(logging.WARNING, text)

    def _log_once(self, level: int, text: str) -> None:
        if text not in self._logged:
            self._logged.add(text)
            log.log(level, "loader %r: %s", self.name, text)


def check_loader(loader: object) -> None:
    """Raise `ConfigError` if `loader` is nothing that batches can come from."""
    is_iterable = hasattr(loader, "__iter__") or hasattr(loader, "__getitem__")
    if isinstance(loader, str | bytes) or not is_iterable:
        raise ConfigError(f"cannot take batches from {loader!r:.80}. Pass a DataLoader or another iterable.")


def check_order(adapter: LoaderAdapter, loader_log: LoaderLog, *, may_refuse: bool) -> None:
    """Warn if the loader's order of samples could not be repeated after a stop.

    If we `may_refuse`, a WebDataset that takes its seed from the clock raises `ConfigError` instead.
    """
    if not adapter.is_in_order:
        if adapter.is_patched:
            loader_log.info("in_order=False is ignored, since that order could not be resumed")
        else:
            loader_log.warning_on_rank_0(
                "with in_order=False its order depends on timing, so a resumed run may repeat or miss a few "
                "batches. Set in_order=True."
            )
    if adapter.is_plain_sequence:
        return
    problem = webdataset_stages.find_unseeded(adapter.stream)
    if problem is not None:
        if may_refuse:
            raise ConfigError(
                f"loader {loader_log.name!r}: {problem} To accept that instead, set exact=False."
            )
        loader_log.warning_on_rank_0(problem)
    if webdataset_stages.may_shuffle_uncounted(adapter.stream):
        loader_log.warning_on_rank_0(
            "its WebDataset may repeat inside persistent workers, where the guard cannot count the shuffles, "
            "so a run that is resumed after its first epoch is not bit-exact. Call with_epoch() on the "
            "WebLoader, or set persistent_workers=False."
        )
