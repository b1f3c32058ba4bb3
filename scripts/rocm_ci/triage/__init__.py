"""Gives every red test a cause."""
