"""A task of an attached job. Its arguments are its order, and then submitit's own command."""

import json
import os
import signal
import sys


def main() -> None:
    order = json.loads(sys.argv[1])
    warning = order["options"]["signal"]
    early: list[int] = []

    def hold(signum: int, _frame: object) -> None:
        early.append(signum)

    # Before any slow import, during which these would kill us.
    for signum in (signal.Signals["SIG" + warning], signal.SIGTERM):
        signal.signal(signum, hold)
    os.environ["SUBMITIT_PREEMPT_SIGNAL"] = warning  # submitit reads it as it is imported.

    from preempt.integrations._submitit import supervision
    from preempt.integrations._submitit.order import Order

    folder = sys.argv[sys.argv.index("submitit.core._submit") + 1]
    if supervision.is_needed():
        sys.exit(supervision.run(Order(**order), folder, early))

    from preempt.integrations._submitit.task import Task

    Task(Order(**order), early, hold).run(folder)


if __name__ == "__main__":
    main()
