"""Starts a contender: `launch.py train`, `launch.py submit`, or `launch.py -m ...` as a Hydra app."""

import os
import sys

from benchmarks.survival import contenders


def app(config):
    from benchmarks.survival.contenders import with_lightning

    with_lightning(config.get("preempt"))


if __name__ == "__main__":
    if sys.argv[1] == "submit":
        executor = contenders.submitit.AutoExecutor(contenders.HOME / "submitit", slurm_max_num_timeout=3)
        executor.update_parameters(nodes=2, timeout_min=30, slurm_partition=sys.argv[2])
        if contenders.PLAN:
            executor.update_parameters(slurm_srun_args=["--kill-on-bad-exit"])
        executor.submit(contenders.WithSubmitit())
    elif sys.argv[1] == "-m":
        import hydra

        hydra.main(version_base=None)(app)()
    elif contenders.WHO.startswith("submitit"):
        contenders.WithSubmitit()()
    elif contenders.WHO == "preempt" and not os.environ.get("THROUGH_LIGHTNING"):
        contenders.with_guard()
    else:
        contenders.with_lightning()
