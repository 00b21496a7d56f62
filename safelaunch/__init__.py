"""A launcher for distributed PyTorch that explains hangs and ends them."""

__version__ = "0.2.0"
