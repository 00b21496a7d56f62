"""Decide whether a job is ended, and with which exit code.

This package only computes decisions from data. run/ carries them out, explain/ finds the cause, and
report/ puts it into words. docs/verdicts.md describes the policy for users.
"""
