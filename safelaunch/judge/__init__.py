"""A history of evidence to a verdict. Nothing here reads a clock, a file or a socket."""
