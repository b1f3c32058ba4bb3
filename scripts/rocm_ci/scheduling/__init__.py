"""Decides what each worker does next. It has no I/O and no clock, so that it can be simulated."""
