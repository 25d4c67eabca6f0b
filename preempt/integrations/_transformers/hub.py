"""Keeps our runs' folders out of the Trainer's uploads to the Hub, which take nearly all of `output_dir`.

We add patterns to the upload's `ignore_patterns`. We look for the folders at each upload, so that this also
holds for the runs of other jobs, and for a process that only pushes. An upload in the background lists the
files later, so the patterns also cover the files that are yet to come.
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
from preempt._checkpoint.disk.manifest import MANIFEST
from preempt._job.state.identity import RUNS
from preempt._run import record
from preempt.integrations._transformers import private

_OURS_ANYWHERE = (f"{RUNS}/*", f"*/{RUNS}/*", ".preempt-*", "*/.preempt-*")
_OURS_IN_A_RUN = (
    f"{PREFIX}*.json",
    f"{PREFIX}*.jsonl",
    ".ending-*",
    ".launch-*",
    "requests/*.ask",
    "requests/*.answer",
)
_OUR_FIRST_BYTES = (b'{"format": ', b'{"host": ')
"""How our JSON files and our lock begin. A file of the user's may have the same name as one of them."""


@functools.cache
def patch_trainer() -> None:
    """Patch the uploads once, and for good, since our folders stay on the disk when the callback has gone."""
    for name in private.pushing_methods():
        wrapped(Trainer, name, _push)


def _push(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Wraps a method of the Trainer that uploads, so that its upload goes through `_upload`."""
    module = transformers.trainer
    if hasattr(module, "hf_api"):
        patch = wrapped(module, "hf_api", lambda hf_api: _FilteringHfApi(hf_api()))
    else:
        patch = wrapped(module, "upload_folder", _upload)  # Older releases import the function itself.
    with patch:
        return original(*args, **kwargs)


class _FilteringHfApi:
    """Stands in for the Trainer's `HfApi`, and changes only its `upload_folder`."""

    def __init__(self, api: Any) -> None:
        self._api = api
        self.upload_folder = functools.partial(_upload, api.upload_folder)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._api, name)


def _upload(
    original: Callable[..., Any], *, folder_path: Any, ignore_patterns: Any = None, **kwargs: Any
) -> Any:
    """Wraps `upload_folder`, and adds our patterns to those that it is to ignore."""
    if isinstance(ignore_patterns, str):
        ignore_patterns = [ignore_patterns]
    patterns = [*(ignore_patterns or []), *_our_patterns(Path(folder_path))]
    return original(folder_path=folder_path, ignore_patterns=patterns, **kwargs)


def _our_patterns(top: Path) -> Iterator[str]:
    """Yield patterns for all our files below the folder that is uploaded."""
    yield from _OURS_ANYWHERE
    for name, subfolders, files in os.walk(top):
        folder = Path(name)
        is_a_run = any(file.endswith(record.FILE) for file in files) and bool(record.read(folder))
        if not is_a_run:
            continue
        if folder == top:
            yield from _our_patterns_among_users_files(folder)
        else:
            yield f"{glob.escape(folder.relative_to(top).as_posix())}/*"
            subfolders.clear()  # The walk need not go further down.


def _our_patterns_among_users_files(folder: Path) -> Iterator[str]:
    """Yield the patterns for a run whose `dir` is the `output_dir` itself."""
    yield from _OURS_IN_A_RUN
    step_folders = [path for path in folder.glob("step-[0-9]*") if path.is_dir()]
    checkpoints = [path for path in step_folders if (path / MANIFEST).exists()]
    if checkpoints == step_folders:
        yield "step-[0-9]*/*"
    else:  # The user has folders with such names too.
        yield from (f"{path.name}/*" for path in checkpoints)
    for path in (*folder.glob("*.json*"), folder / "lock"):
        if path.is_file():
            with path.open("rb") as file:
                if file.read(20).startswith(_OUR_FIRST_BYTES):
                    yield glob.escape(path.name)
