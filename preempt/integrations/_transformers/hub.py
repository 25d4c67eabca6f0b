"""Keeps runs' folders out of the Trainer's uploads to the Hub, which take nearly all of `output_dir`.

We look for the folders at each upload, so that this also holds for other jobs' runs, and for a process that
only pushes. An upload in the background lists the files later, so the patterns also cover what is to come.
"""

from __future__ import annotations

import functools
import glob
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import transformers.trainer
from transformers import Trainer

from preempt._base.own_files import PREFIX
from preempt._base.patches import wrapped
from preempt._checkpoint.manifest import MANIFEST
from preempt._job.state.run_dir import RUNS
from preempt._run import record
from preempt.integrations._transformers import private

_ANYWHERE = (f"{RUNS}/*", f"*/{RUNS}/*", ".preempt-*", "*/.preempt-*")
_IN_A_RUN = (
    f"{PREFIX}*.json",
    f"{PREFIX}*.jsonl",
    ".ending-*",
    ".launch-*",
    "requests/*.ask",
    "requests/*.answer",
)
_FIRST_BYTES = (b'{"format": ', b'{"host": ')  # Of our JSON files, and of the lock.


@functools.cache
def patch_trainer() -> None:
    """This lasts as long as the process, since our folders stay on the disk when the callback has gone."""
    for name in private.pushing_methods():
        wrapped(Trainer, name, _push)


def _push(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    module = transformers.trainer
    if hasattr(module, "hf_api"):
        patch = wrapped(module, "hf_api", lambda hf_api: _Api(hf_api()))
    else:
        patch = wrapped(module, "upload_folder", _upload)  # Older releases import the function itself.
    with patch:
        return stock(*args, **kwargs)


class _Api:
    """Stands in for the Trainer's `HfApi`."""

    def __init__(self, api: Any) -> None:
        self._api = api
        self.upload_folder = functools.partial(_upload, api.upload_folder)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._api, name)


def _upload(upload: Callable[..., Any], *, folder_path: Any, ignore_patterns: Any = None, **kw: Any) -> Any:
    theirs = [ignore_patterns] if isinstance(ignore_patterns, str) else ignore_patterns or []
    return upload(folder_path=folder_path, ignore_patterns=[*theirs, *_ours_in(Path(folder_path))], **kw)


def _ours_in(top: Path) -> Iterator[str]:
    yield from _ANYWHERE
    for name, subfolders, files in os.walk(top):
        folder = Path(name)
        is_a_run = any(each.endswith(record.FILE) for each in files) and bool(record.read(folder))
        if is_a_run and folder == top:
            yield from _among_the_users_files(folder)
        elif is_a_run:
            yield f"{glob.escape(folder.relative_to(top).as_posix())}/*"
            subfolders.clear()


def _among_the_users_files(folder: Path) -> Iterator[str]:
    """For a run whose `dir` is the `output_dir` itself."""
    yield from _IN_A_RUN
    steps = [each for each in folder.glob("step-[0-9]*") if each.is_dir()]
    ours = [each for each in steps if (each / MANIFEST).exists()]
    yield from ["step-[0-9]*/*"] if ours == steps else (f"{each.name}/*" for each in ours)
    for path in (*folder.glob("*.json*"), folder / "lock"):
        if path.is_file():
            with path.open("rb") as file:
                if file.read(20).startswith(_FIRST_BYTES):
                    yield glob.escape(path.name)
