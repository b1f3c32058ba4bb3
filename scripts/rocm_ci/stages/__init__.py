"""Runs a job's stages, each of which turns into journal records."""
