"""The record of a run: its typed records, result folders, the history, and other tools' files."""
