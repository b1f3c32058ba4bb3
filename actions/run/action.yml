name: rocm-ci run
description: Runs one job. It prints the host, builds, installs, runs every stage and reports.
inputs:
  settings:
    description: The workflow's inputs, as a YAML or JSON mapping.
    default: ""
  job:
    description: One entry of the plan action's `test` or `after`, as JSON. Without it, the settings must leave one job.
    default: ""
  base-wheels:
    description: With `ask`, a job with shared wheels stops before it tries the base. With `restored`, it goes on.
    default: ""
outputs:
  base-wheels-key:
    description: If it stopped, the cache key from which to restore .rocm-ci-wheels before it goes on.
    value: ${{ steps.run.outputs.base-wheels-key }}
  verdict:
    description: green, red or unsound.
    value: ${{ steps.run.outputs.verdict }}
  totals:
    description: A JSON object with the total and the count of each outcome.
    value: ${{ steps.run.outputs.totals }}
  cache-key:
    description: The key under which to save the config's `cache`. Empty when it must not be saved.
    value: ${{ steps.run.outputs.cache-key }}
runs:
  using: composite
  steps:
    - name: Build, install and test
      id: run
      shell: bash
      env:
        ROCM_CI_INPUTS: ${{ toJSON(inputs) }}
      run: exec python3 -I "$GITHUB_ACTION_PATH/../../scripts/bootstrap.py" run
