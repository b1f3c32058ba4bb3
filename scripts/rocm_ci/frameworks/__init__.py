"""The test frameworks. Each declares one `Framework`, and turns its own ways into the runner's."""
