"""What a resumed run needs, beside its tracked objects, to end with the bits of an undisturbed one."""

__all__: list[str] = []
