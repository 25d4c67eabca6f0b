"""A Hydra app that reports what it finds. It loads torch only for `guarded=true`."""

import json
import signal
import sys
import time
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig

VERSION = (
    {"version_base": "1.3"} if hydra.__version__.startswith("1.3") else {"execution_whitelist": ["preempt.*"]}
)


def train(cfg, restarts):
    import preempt

    state = {"seen": [], "cfg": cfg}  # torch.load(weights_only=True) would refuse a DictConfig.
    if cfg.warn_at == 0 and not restarts:
        signal.raise_signal(signal.SIGUSR1)
    with preempt.Guard(cfg.preempt, **cfg.get("in_code", {})) as guard:
        guard.resume(state=state)
        while guard.steps < 4:
            if guard.steps + 1 == cfg.warn_at:
                signal.raise_signal(signal.SIGUSR1)
            state["seen"].append([cfg.x, restarts])
            guard.step()
    return {"seen": state["seen"], "guard": str(guard.dir)}


@hydra.main(config_path=".", config_name="config", **VERSION)
def main(cfg):
    import preempt
    from tests.support import internals

    restarts = internals.restarts()
    assert cfg.x != "bad", "x is bad"
    if cfg.x == "unguarded" and not restarts:
        signal.raise_signal(signal.SIGUSR1)
        time.sleep(60)
    if cfg.x in ("prepares", "handles") and not restarts:
        if cfg.x == "handles":
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        print("holding", flush=True)
        time.sleep(200)
    found = train(cfg, restarts) if cfg.guarded else {}
    found.update(
        options=vars(preempt.Config()),
        output=HydraConfig.get().runtime.output_dir,
        run_dir=cfg.get("run_dir"),
        restarts=restarts,
        main=getattr(sys.modules["__main__"].__spec__, "name", None),
    )
    report = Path(HydraConfig.get().runtime.cwd, f"report-{HydraConfig.get().job.get('num', 0)}.json")
    report.write_text(json.dumps(found, default=str))


if __name__ == "__main__":
    main()
