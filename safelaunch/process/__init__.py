"""Start, signal and reap the job's processes, and carry their input and output.

safelaunch runs as two processes. The guard is the one that the user starts (guard.py). It forks the
supervisor, which starts and watches the ranks. Each of the two cleans up if the other is killed.
"""
