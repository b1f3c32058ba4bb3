name: rocm-ci finish
description: Ends a rocm-ci process that still runs, and writes the reports from its journal. Run it always.
outputs:
  artifact:
    description: The name for the job's artifact. Empty if the job never began.
    value: ${{ steps.finish.outputs.artifact }}
  path:
    description: The folder to upload under that name.
    value: ${{ steps.finish.outputs.path }}
runs:
  using: composite
  steps:
    - name: Finish
      id: finish
      shell: bash
      run: exec python3 -I "$GITHUB_ACTION_PATH/../../scripts/bootstrap.py" finish
