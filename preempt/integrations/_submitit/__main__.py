"""The command of each task of an attached job. Its arguments are a `JobSpec`, and submitit's own command.

On Slurm this runs twice in each task: first as the supervisor, and then as that supervisor's child.
"""

import json
import os
import signal
import sys


def main() -> None:
    """Record the signals from now on, and become the supervisor or the task."""
    spec_fields = json.loads(sys.argv[1])
    warning = spec_fields["options"]["signal"]
    early_signals: list[int] = []

    def record_signal(signum: int, _frame: object) -> None:
        early_signals.append(signum)

    # This comes before the slow imports, during which these signals would kill us.
    for signum in (signal.Signals["SIG" + warning], signal.SIGTERM):
        signal.signal(signum, record_signal)
    os.environ["SUBMITIT_PREEMPT_SIGNAL"] = warning  # submitit reads it as it is imported.

    from preempt.integrations._submitit import supervision
    from preempt.integrations._submitit.job_spec import JobSpec

    spec = JobSpec(**spec_fields)
    folder = sys.argv[sys.argv.index("submitit.core._submit") + 1]
    if supervision.is_needed():
        sys.exit(supervision.run(spec, folder, early_signals))

    from preempt.integrations._submitit.task import Task

    Task(spec, early_signals, record_signal).run(folder)


if __name__ == "__main__":
    main()
