"""The unit from which a generated script is put together."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Part:
    """The lines that one loader or one kind of state adds at each place in a script.

    `$name` marks a variable that lives as long as the training. The generator writes it as `name`,
    `self.name` or `experiment.name`, depending on where the script keeps its state.
    """

    definitions: str = ""
    """Classes and functions, at the top level."""
    setup: str = ""
    epoch_top: str = ""
    """An interrupted epoch runs these lines again, so they must write no file."""
    before_forward: str = ""
    """These lines may change `x` and `y`."""
    after_backward: str = ""
    """These lines run once a batch, and can read `x`, `y`, `prediction` and `loss`."""
    before_update: str = ""
    after_update: str = ""
    """These lines run once a step, above or below `guard.step()`."""
    after_validation: str = ""
    """These lines can read `val_loss` and `epoch`."""
    after_loops: str = ""
    results: tuple[str, ...] = ()
    """Expressions whose final values the script saves, and the test compares."""
    listable: tuple[str, ...] = ()
    """The variables that may be given to `resume()`."""
    modules: dict[str, str] = dataclasses.field(default_factory=dict)
    """Further files of the script, by name."""
