defaults:
  - preempt: default
  - _self_

x: 0
y: 1
guarded: false
warn_at: null
