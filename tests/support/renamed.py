"""A framework as its next version might be: it works as before, under other private names."""

import importlib.util
import os
import re
import shutil
from pathlib import Path


def install(package, names, folder, only="**/*.py"):
    """Put a copy of `package` in `folder`, with `names` renamed in the files that match `only`."""
    source = Path(importlib.util.find_spec(package).submodule_search_locations[-1])
    copy = shutil.copytree(source, Path(folder, package), copy_function=os.symlink)
    pattern, found = re.compile(rf"\b({'|'.join(names)})\b"), set()
    for path in copy.glob(only):
        if hits := pattern.findall(text := path.read_text()):
            path.unlink()  # It is a link to the real file.
            path.write_text(pattern.sub(r"\1_v2", text))
            found.update(hits)
    assert found == set(names), f"{package} has no {set(names) - found}"
