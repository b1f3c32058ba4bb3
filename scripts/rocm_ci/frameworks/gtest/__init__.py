"""A GoogleTest stage: we list each binary's cases, and run them in batches."""
