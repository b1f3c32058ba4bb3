"""Reads failures and names them. It decides nothing."""
