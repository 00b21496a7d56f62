"""An address, a port and an interface that have been seen to work."""
