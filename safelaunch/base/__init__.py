"""What any part may need from the system: the loop, /proc, output, time limits."""
