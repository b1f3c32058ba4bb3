name: ROCm tests
on:
  push:
    branches: ["main"]
  pull_request:
    types: [opened, synchronize, reopened, labeled]
  merge_group:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:
    inputs:
      rerun-of:
        description: The id of a red run, to run again only what is not green
permissions:
  contents: read
  actions: read  # For the history and for reruns.
  # Add `statuses: write` and `pull-requests: write` for a status and a comment.
concurrency:
  group: >-
    ${{ github.workflow }}-${{ (github.event.action != 'labeled' || contains(fromJSON('["ci-models"]'), github.event.label.name))
    && github.event.pull_request.number || github.run_id }}
  cancel-in-progress: true
jobs:
  unit-tests:
    # Another label starts nothing, and cancels nothing.
    if: >-
      github.event.action != 'labeled' || contains(fromJSON('["ci-models"]'), github.event.label.name)
    uses: org/rocm-ci/.github/workflows/unit-tests.yml@v1
    with:
      rerun-of: ${{ inputs.rerun-of }}
