"""CI for ROCm projects: no test lost, no GPU idle, no red without a cause."""

__version__ = "1.0.0"
