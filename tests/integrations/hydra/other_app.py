"""A Hydra app that knows nothing of `preempt`."""

import hydra
from omegaconf import OmegaConf

# Hydra 1.3 warns without a `version_base`, and 1.4 with one.
VERSION = {"version_base": "1.3"} if hydra.__version__.startswith("1.3") else {}


@hydra.main(config_path=None, **VERSION)
def main(_cfg):
    if OmegaConf.has_resolver("preempt"):
        print("the plug-in is loaded")


if __name__ == "__main__":
    main()
