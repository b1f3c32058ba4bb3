name: rocm-ci clean
description: Gives files back to the runner's user and removes what rocm-ci made. Run it last, always.
runs:
  using: composite
  steps:
    - name: Clean up
      shell: bash
      run: exec python3 -I "$GITHUB_ACTION_PATH/../../scripts/bootstrap.py" clean
