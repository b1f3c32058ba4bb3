"""Starts, watches and ends the project's processes from outside."""
