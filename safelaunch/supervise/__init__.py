"""Start, watch, signal and end this supervisor's processes."""
