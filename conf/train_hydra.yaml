# For slurm_examples/train_hydra.py.
defaults:
  - preempt: default
  - _self_

lr: 0.05
epochs: 20
pause: 0.05 # Seconds added to each step, as by a big model.
