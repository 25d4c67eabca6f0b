defaults: [{preempt: default}, _self_]
party: callback
