"""The parts of `PreemptCallback`. Only `private` knows names that transformers does not document."""

__all__: list[str] = []
