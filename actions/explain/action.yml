name: rocm-ci explain
description: Finds out by experiment why a test of the results in the inbox failed, and writes the answer to the summary.
inputs:
  test:
    description: The id of a red or flaky test.
    default: ""
  mode:
    description: Where it failed in several modes. The first if empty.
    default: ""
  good:
    description: A commit at which the test passed, to find the first bad one.
    default: ""
runs:
  using: composite
  steps:
    - name: Run the experiments
      id: explain
      shell: bash
      env:
        ROCM_CI_INPUTS: ${{ toJSON(inputs) }}
      run: exec python3 -I "$GITHUB_ACTION_PATH/../../scripts/bootstrap.py" explain
