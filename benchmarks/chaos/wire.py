"""How a job talks to the `Injector`. A batch script runs this file, with a request as NAME=VALUE words.

It imports only the standard library, so that it starts quickly.
"""

import json
import os
import socket
import sys

MOST_BYTES = 1 << 16


def this_start():
    """The job's id as Slurm's commands take it, and how often Slurm has started that job before."""
    job = os.environ.get("SLURM_JOB_ID")
    if task := os.environ.get("SLURM_ARRAY_TASK_ID"):
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{task}"
    return {"job": job, "restarts": int(os.environ.get("SLURM_RESTART_COUNT", 0))}


def ask(**request):
    """Returns the injector's answer, once it has done what was asked."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.connect(os.environ["CHAOS_INJECTOR"])
        connection.send(json.dumps(this_start() | request).encode())
        return json.loads(connection.recv(MOST_BYTES) or "null")


if __name__ == "__main__":
    if answer := ask(**dict(word.split("=") for word in sys.argv[1:])):
        print(answer)
