"""The watchers, which sample, signal and end the processes that a starter has started."""
