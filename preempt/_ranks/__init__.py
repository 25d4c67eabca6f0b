"""Brings all ranks to the same safe point, and notices when one of them cannot come.

A signal reaches the ranks at slightly different moments, or reaches only one of them. If each rank stopped
as soon as it saw the signal, one would start to save while another waited for it in a collective, and the
job would hang. So the ranks first agree on a step, and then all stop after that step.

They agree through the key-value store of torch's process group, on background threads. A collective would
not do, because it needs the training threads, and these may already be waiting in another collective.

Read the files in this order:

1. `gate.py` has the counter that each step passes. A notice closes this gate.
2. `store.py` finds the process group's store, and opens more connections to it.
3. `event_log.py` builds one ordered log in the store, which all ranks read and write.
4. `agreement.py` uses that log to turn one rank's notice into a decision of all ranks.
5. `independent.py` replaces the agreement if the ranks do not take their steps together.
6. `peers.py` lets the ranks exchange small values, for example during a save. `first_meeting.py` does the
   same before the log exists, and `group.py` has the few real collectives that we use.
7. `heartbeat.py` notices a rank that has died, has frozen or is out of step. `roll_call.py` finds the rank
   behind a failed collective. Both ask `stuck.py` which collectives this rank has begun.
"""

__all__: list[str] = []
