"""What a supervisor does with the processes that have been started: look, signal and end."""
