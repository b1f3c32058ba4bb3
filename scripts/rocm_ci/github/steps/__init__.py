"""The steps that the composite actions call."""
