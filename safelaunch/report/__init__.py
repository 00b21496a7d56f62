"""A verdict, as text and as JSON."""
