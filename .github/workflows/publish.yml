name: Publish a fork's results

on:
  workflow_call:
    inputs:
      workflow:
        description: The file of the workflow that calls unit-tests.yml, such as `ci.yml`.
        type: string
        required: true
      name:
        description: The `name` of that call, if it has one.
        type: string
      control-runner:
        description: A runner's label, or a JSON list of labels. ubuntu-latest if empty.
        type: string

# No permissions are declared: it inherits what your workflow granted, and checks nothing out.
jobs:
  publish:
    runs-on: >-
      ${{ startsWith(inputs.control-runner, '[') && fromJSON(inputs.control-runner)
      || inputs.control-runner || 'ubuntu-latest' }}
    timeout-minutes: 30
    steps:
      - name: Post the run's verdict
        uses: $/actions/publish
        with:
          name: ${{ inputs.name }}
          workflow: ${{ inputs.workflow }}
      - name: Clean up
        if: always()
        uses: $/actions/clean
