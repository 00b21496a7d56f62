"""Whether a job is ended, and with which code. Nothing here acts, or knows a stack or a word."""
