"""A running job: its signals, output, restarts and end, and the probe."""
