name: rocm-ci locate
description: Finds the commit, the results and the kind of job in which a test of an earlier run failed.
inputs:
  run:
    description: The run's id or address.
    default: ""
  test:
    description: The id of a red or flaky test.
    default: ""
  mode:
    description: Where it failed in several modes. The first if empty.
    default: ""
  artifact:
    description: The artifact with the merged results. If empty, the one that has the test.
    default: ""
  runner:
    description: Replaces the run's labels.
    default: ""
  image:
    description: Replaces the run's image.
    default: ""
  container-options:
    description: Replaces the run's Docker options.
    default: ""
  token:
    description: Needs `actions` read.
    default: ${{ github.token }}
outputs:
  commit:
    description: The commit that the run tested.
    value: ${{ steps.locate.outputs.commit }}
  run:
    description: The run's id.
    value: ${{ steps.locate.outputs.run }}
  artifact:
    description: The artifact with its merged results.
    value: ${{ steps.locate.outputs.artifact }}
  runner:
    description: A JSON list of the job's labels.
    value: ${{ steps.locate.outputs.runner }}
  image:
    description: The job's image.
    value: ${{ steps.locate.outputs.image }}
  options:
    description: The job's Docker options.
    value: ${{ steps.locate.outputs.options }}
runs:
  using: composite
  steps:
    - name: Find the test's job
      id: locate
      shell: bash
      env:
        ROCM_CI_INPUTS: ${{ toJSON(inputs) }}
      run: exec python3 -I "$GITHUB_ACTION_PATH/../../scripts/bootstrap.py" locate
