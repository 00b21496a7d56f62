"""Finds an address, a port and a network interface for the ranks, by testing that they work."""
