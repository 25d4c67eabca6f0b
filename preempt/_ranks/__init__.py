"""Bringing all ranks to one safe point, and noticing when one of them cannot come."""

__all__: list[str] = []
