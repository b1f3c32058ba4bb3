"""The keys of failures as earlier releases made them, to compare a run with a history that they wrote."""
