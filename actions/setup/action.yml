name: rocm-ci setup
description: Sets rocm-ci up in a private environment, and starts the job's clock. Any other action does so too if it must.
inputs:
  install-git:
    description: With `true`, installs git if the image lacks it, so that the checkout is no archive. For containers.
    default: "false"
outputs:
  command:
    description: The path of the `rocm-ci` command. It is not put on PATH.
    value: ${{ steps.setup.outputs.command }}
  inbox:
    description: The folder to download artifacts into, with `merge-multiple`.
    value: ${{ steps.setup.outputs.inbox }}
runs:
  using: composite
  steps:
    - name: Set rocm-ci up
      id: setup
      shell: bash
      env:
        ROCM_CI_INPUTS: ${{ toJSON(inputs) }}
      run: exec python3 -I "$GITHUB_ACTION_PATH/../../scripts/bootstrap.py" setup
