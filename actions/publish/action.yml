name: rocm-ci publish
description: From `workflow_run`, posts the status and the comment for a fork's pull request.
inputs:
  name:
    description: The name of the call.
    default: ""
  workflow:
    description: The file of the workflow that calls rocm-ci, such as `ci.yml`.
    required: true
  token:
    description: Needs `actions` read, `statuses` write and `pull-requests` write.
    default: ${{ github.token }}
runs:
  using: composite
  steps:
    - name: Post the run's verdict
      shell: bash
      env:
        ROCM_CI_INPUTS: ${{ toJSON(inputs) }}
      run: exec python3 -I "$GITHUB_ACTION_PATH/../../scripts/bootstrap.py" publish
