"""A Hydra app that waits in its third step for the warning. `party` is "callback", "own" or "stock"."""

import os
import signal
import sys
import threading

import hydra
from hydra.core.hydra_config import HydraConfig


@hydra.main(config_path=".", config_name="config", version_base="1.3")
def main(cfg):
    import preempt

    again = "SLURM_RESTART_COUNT" in os.environ
    if again and (cfg.party == "own" or cfg.preempt.mode == "submitit"):
        return  # These leave no checkpoint to look at.
    import lightning

    from preempt.integrations.lightning import PreemptCallback
    from tests.integrations.modes.trainer import fit

    heard = threading.Event()

    def own(signum, frame):
        print("own handler acts")
        sys.exit(75 if preempt.requeue() else 1)

    def during(trainer):
        print(f"attempt {int(again)} step {trainer.global_step}")
        if trainer.global_step == 2 and not again:
            with preempt.signals.subscribe(cfg.preempt.signal, lambda _: heard.set()):
                print("holding")
                assert heard.wait(200)

    if cfg.party == "own":
        signal.signal(signal.Signals[f"SIG{cfg.preempt.signal}"], own)
    callbacks = [] if cfg.party == "stock" else [PreemptCallback(cfg.preempt)]
    fit(lightning, during, callbacks, HydraConfig.get().runtime.output_dir)


if __name__ == "__main__":
    main()
