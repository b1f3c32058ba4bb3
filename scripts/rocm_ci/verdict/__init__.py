"""Decides what a result folder comes to, from its journal and logs alone."""
