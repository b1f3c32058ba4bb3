"""Recognises known kinds of failure in a log."""
