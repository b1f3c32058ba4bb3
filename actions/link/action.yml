name: rocm-ci link
description: Links the summary and the pull request's comment to the report page, once that is uploaded.
inputs:
  page-url:
    description: The address of the uploaded page.
    default: ""
  token:
    description: Edits the comment if it has `pull-requests` write.
    default: ${{ github.token }}
runs:
  using: composite
  steps:
    - name: Link to the page
      id: link
      shell: bash
      env:
        ROCM_CI_INPUTS: ${{ toJSON(inputs) }}
      run: exec python3 -I "$GITHUB_ACTION_PATH/../../scripts/bootstrap.py" link
