"""Checks of the machine, the network and the packages, for problems that make jobs hang.

`safelaunch doctor` runs them all. The preflight runs a quick subset before every job.
"""
