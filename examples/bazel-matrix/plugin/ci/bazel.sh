#!/bin/sh
# Takes Bazel's arguments. A fork's pull request has no key, and runs its tests on the runner.
verb=$1
shift
if [ -f rbe.key ]; then where=rbe; else where=fork; fi
if [ "$verb" = test ]; then set -- "--config=$where" "$@"; fi
exec bazel "$verb" "$@"
