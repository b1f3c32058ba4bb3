"""What a run found: the model, the journal and the history."""
