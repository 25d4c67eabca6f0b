# For slurm_examples/hydra_app.py.
defaults:
  - preempt: default
  - _self_

lr: 0.05
steps: 600
pause: 0.05 # Seconds added to each step, as by a big model.

preempt:
  save_every_s: 600

hydra:
  run:
    # Hydra's default has the time in it, and so would be a new folder after each requeue.
    dir: ${preempt:run_dir}
