"""Put verdicts into words, and deliver them to the terminal, to files and as notifications."""
