"""`preempt run` puts this folder on PYTHONPATH, for any Python. So it imports nothing of ours."""
