"""The steps of the actions that run other commands of ours. The rest are in `github`."""
