#!/bin/sh
# Takes the arguments of `bazel test`. A fork's pull request has no key, and runs its tests on the runner.
if [ -f rbe.key ]; then where=rbe; else where=fork; fi
exec bazel test "--config=$where" "$@"
