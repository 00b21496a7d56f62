"""The project as a whole: its structure, its docs and its parsers."""
