"""The parts of `PreemptCallback`. Only `private` knows names that Lightning does not document."""

__all__: list[str] = []
