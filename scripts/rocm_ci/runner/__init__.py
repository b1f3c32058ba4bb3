"""Runs the tests of any kind of stage on its leases. It knows no test framework."""
