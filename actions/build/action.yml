name: rocm-ci build
description: Builds wheels once, for several test jobs.
inputs:
  settings:
    description: The workflow's inputs, as a YAML or JSON mapping.
    default: ""
  job:
    description: One entry of the plan action's `build`, as JSON. Without it, the settings must leave one job.
    default: ""
outputs:
  wheels-key:
    description: The key under which to save .rocm-ci-wheels, for changes that are built on this commit.
    value: ${{ steps.build.outputs.wheels-key }}
  cache-key:
    description: The key under which to save the config's `cache`. Empty when it must not be saved.
    value: ${{ steps.build.outputs.cache-key }}
runs:
  using: composite
  steps:
    - name: Build the wheels
      id: build
      shell: bash
      env:
        ROCM_CI_INPUTS: ${{ toJSON(inputs) }}
      run: exec python3 -I "$GITHUB_ACTION_PATH/../../scripts/bootstrap.py" build
