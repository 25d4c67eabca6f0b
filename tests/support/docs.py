"""The code in the manual, for tests to run."""

import re

from tests.support.processes import ROOT


def blocks(page, language):
    """The fenced blocks of one language in a page, given by its path from the project's root."""
    found = re.findall(rf"^```{language}\n(.*?)^```$", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)
    assert found, f"{page} has no {language} block"
    return found


def python_blocks(page):
    return blocks(page, "python")
