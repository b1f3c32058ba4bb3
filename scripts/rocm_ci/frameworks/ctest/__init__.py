"""A stage of CTest tests: we schedule them, and CTest judges each."""
