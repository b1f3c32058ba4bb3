"""What GoogleTest and Catch2 share: test binaries that list their cases, and run many in one process."""
