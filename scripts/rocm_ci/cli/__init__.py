"""The `rocm-ci` command: arguments in, exit code out."""
