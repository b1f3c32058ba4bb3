name: rocm-ci report
description: Merges the jobs' results, writes the summary and posts the verdict. It fails unless the run is green.
inputs:
  settings:
    description: The workflow's inputs, as a YAML or JSON mapping.
    default: ""
  record:
    description: The plan action's `record`. Without it, all results found are merged and nothing is posted.
    default: ""
  job-results:
    description: Words such as `test=success`, for the plan, build, test and after jobs and for the download.
    default: ""
  newest-history:
    description: The key of the branch's newest history in the cache. A history that lacks that one does not replace it.
    default: ""
  token:
    description: Posts with `statuses`, `pull-requests` and `issues` write, and reads the history with `actions` read.
    default: ${{ github.token }}
outputs:
  verdict:
    description: green, red or unsound.
    value: ${{ steps.report.outputs.verdict }}
  totals:
    description: A JSON object with the total and the count of each outcome.
    value: ${{ steps.report.outputs.totals }}
  artifact:
    description: The name for the merged artifact.
    value: ${{ steps.report.outputs.artifact }}
  path:
    description: The merged result folder.
    value: ${{ steps.report.outputs.path }}
  page:
    description: The report page as a file of its own, to upload unzipped.
    value: ${{ steps.report.outputs.page }}
  job-artifacts:
    description: A JSON list of the names of the jobs' artifacts.
    value: ${{ steps.report.outputs.job-artifacts }}
  history-key:
    description: The cache key to save the history under. Empty when it must not be saved.
    value: ${{ steps.report.outputs.history-key }}
  history-artifact:
    description: The name under which to upload the history. Empty when it must not be saved.
    value: ${{ steps.report.outputs.history-artifact }}
  history-path:
    description: The folder to upload under that name.
    value: ${{ steps.report.outputs.history-path }}
runs:
  using: composite
  steps:
    - name: Merge and judge
      id: report
      shell: bash
      env:
        ROCM_CI_INPUTS: ${{ toJSON(inputs) }}
      run: exec python3 -I "$GITHUB_ACTION_PATH/../../scripts/bootstrap.py" report
