self-hosted-runner:
  labels: [linux-x86-64-4gpu-amd-gfx942]

paths:
  .github/workflows/*.yml:
    ignore:
      # GitHub resolves `$/PATH` in the workflow's own commit. actionlint 1.7.12 does not know the form.
      - 'specifying action "\$/actions/[a-z]+" in invalid format'
