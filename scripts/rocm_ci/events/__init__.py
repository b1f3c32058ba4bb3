"""Reads a log as a list of failure events, with a small grammar for each form that they take."""
