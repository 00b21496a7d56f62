"""Helpers that any part may use: the event loop, /proc, output, blocking calls and durations."""
