"""The run's folder: where it is, and all in it that is no checkpoint."""

__all__: list[str] = []
