name: rocm-ci resolve
description: Refuses unsafe events and chooses the commit to test. For `rerun-of`, it fetches that run's results.
inputs:
  settings:
    description: The workflow's inputs, as a YAML or JSON mapping.
    default: ""
  token:
    description: Needs `actions` read, for `rerun-of` only.
    default: ${{ github.token }}
outputs:
  commit:
    description: The commit to check out.
    value: ${{ steps.resolve.outputs.commit }}
  history-key:
    description: The prefix under which the cache holds the history.
    value: ${{ steps.resolve.outputs.history-key }}
  history-keys:
    description: That prefix, and any to fall back to, one a line.
    value: ${{ steps.resolve.outputs.history-keys }}
runs:
  using: composite
  steps:
    - name: Choose the commit
      id: resolve
      shell: bash
      env:
        ROCM_CI_INPUTS: ${{ toJSON(inputs) }}
      run: exec python3 -I "$GITHUB_ACTION_PATH/../../scripts/bootstrap.py" resolve
