"""The wiring: a job, each of its attempts, and the supervisor that watches one."""
