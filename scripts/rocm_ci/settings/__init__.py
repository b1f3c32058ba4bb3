"""Reads values, YAML files and the shapes of keys, whatever the keys mean."""
