name: CI
on: [push, pull_request]
permissions:
  contents: read
jobs:
  unit-tests:
    uses: org/rocm-ci/.github/workflows/unit-tests.yml@v1
