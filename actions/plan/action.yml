name: rocm-ci plan
description: Checks the config, computes the job matrices and posts the pending status.
inputs:
  settings:
    description: The workflow's inputs, as a YAML or JSON mapping.
    default: ""
  has-registry-password:
    description: Whether a password goes with `registry-username`.
    default: "false"
  token:
    description: Posts the status if it has `statuses` write.
    default: ${{ github.token }}
outputs:
  build:
    description: A JSON list of the jobs that build wheels.
    value: ${{ steps.plan.outputs.build }}
  test:
    description: A JSON list of the test jobs.
    value: ${{ steps.plan.outputs.test }}
  after:
    description: A JSON list of the test jobs that need a stage of another job.
    value: ${{ steps.plan.outputs.after }}
  max-parallel:
    description: How many jobs of a matrix may run at once.
    value: ${{ steps.plan.outputs.max-parallel }}
  record:
    description: What was planned, for the report action.
    value: ${{ steps.plan.outputs.record }}
  commit:
    description: The commit to test.
    value: ${{ steps.plan.outputs.commit }}
  artifact:
    description: The name for the artifact with the history and earlier results.
    value: ${{ steps.plan.outputs.artifact }}
  path:
    description: The folder to upload under that name.
    value: ${{ steps.plan.outputs.path }}
  wheels-artifact:
    description: For a rerun, the name for the artifact with the earlier run's wheels. Otherwise empty.
    value: ${{ steps.plan.outputs.wheels-artifact }}
  wheels-path:
    description: The folder to upload under that name.
    value: ${{ steps.plan.outputs.wheels-path }}
  job-artifacts:
    description: A pattern that matches the artifacts of all test jobs.
    value: ${{ steps.plan.outputs.job-artifacts }}
runs:
  using: composite
  steps:
    - name: Plan the jobs
      id: plan
      shell: bash
      env:
        ROCM_CI_INPUTS: ${{ toJSON(inputs) }}
      run: exec python3 -I "$GITHUB_ACTION_PATH/../../scripts/bootstrap.py" plan
