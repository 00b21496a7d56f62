"""What safelaunch says: reports, advice, warnings and `status`."""
