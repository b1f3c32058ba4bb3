"""Stands in for a download that only one stage needs."""

import os
from pathlib import Path

Path(os.environ["ROCM_CI_TEMP"], "weights.txt").write_text("0.5 2.5 1.0")
