"""Checks of the machine and the packages."""
