"""Finds the GPUs and divides them into leases."""
