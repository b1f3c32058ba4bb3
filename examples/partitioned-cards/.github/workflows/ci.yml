name: CI
on:
  pull_request:
  schedule:
    - cron: "0 3 * * *"
permissions:
  contents: read
jobs:
  unit-tests:
    uses: org/rocm-ci/.github/workflows/unit-tests.yml@v1
    with:
      # The fast path for a pull request, and everything at night.
      pytest-args: ${{ github.event_name == 'pull_request' && '-m "not slow"' || '' }}
