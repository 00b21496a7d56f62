"""A launcher for distributed PyTorch that explains hangs and ends them."""

__version__ = "0.1.0"
