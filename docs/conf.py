"""How Sphinx builds the manual as a site. `contributing.md` has the command."""

from importlib import metadata

project = "preempt"
release = metadata.version("preempt-slurm")

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx_copybutton"]
myst_heading_anchors = 4  # Links to headings then work as they do on GitHub.
smartquotes = False  # It would turn the two dashes of an option into one.

default_role = "literal"  # Docstrings mark code with single backticks, as Markdown does.
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
autodoc_typehints = "signature"
napoleon_use_ivar = True

html_theme = "furo"
html_title = f"preempt {release}"
html_show_copyright = False
