"""Reads the results of other tools, to be written to a journal."""
