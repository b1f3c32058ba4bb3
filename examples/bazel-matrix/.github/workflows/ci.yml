name: CI
on: [push, pull_request, workflow_dispatch]
concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true
permissions:
  contents: read
jobs:
  unit-tests:
    uses: org/rocm-ci/.github/workflows/unit-tests.yml@v1
    secrets:
      secret-1: ${{ secrets.RBE_CERTIFICATE }}
      secret-2: ${{ secrets.RBE_KEY }}
