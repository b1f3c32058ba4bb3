"""The kinds of stage. Each turns one test framework's ways into what the runner knows."""
