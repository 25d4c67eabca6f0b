defaults: [{preempt: default}, _self_]
callback: false
own: null  # A signal for which the app sets a handler of its own.
hold: train 2  # Where the first attempt waits for a signal, as "<stage> <step>".
hold_rank: 0
workers: 0
root: null
ckpt_path: null
