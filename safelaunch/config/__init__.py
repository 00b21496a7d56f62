"""The user's words, variables and files, to `Settings` and a `Command`."""
