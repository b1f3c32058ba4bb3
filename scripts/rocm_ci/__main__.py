"""`python -m rocm_ci` is the `rocm-ci` command."""

from rocm_ci.cli.main import main

raise SystemExit(main())
