"""Turns the config file, inputs and known-issue rules into typed plans."""
