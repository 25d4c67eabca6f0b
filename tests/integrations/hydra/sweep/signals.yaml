# @package _global_
hydra:
  sweeper:
    params:
      preempt.signal: USR1,USR2
