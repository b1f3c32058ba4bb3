"""A Bazel stage: one `bazel test`, which schedules its own tests."""
