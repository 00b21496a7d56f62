"""Turns the command line, SAFELAUNCH_* variables and TOML files into `Settings` and a `Command`."""
