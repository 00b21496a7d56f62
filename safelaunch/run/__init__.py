"""Connects the other folders: it runs a job, each of its attempts, and the supervisor of each.

job.py starts the ranks, supervisor.py watches them, and leader.py decides when the job ends.
"""
