"""The parts of `PreemptCallback`. Only `private` knows names that Lightning does not document."""

from preempt.integrations._lightning.private import installed

__all__: list[str] = []

installed()  # Says what to install, where another module would only miss one of Lightning's dependencies.
