import os
from pathlib import Path

import pytest


@pytest.mark.parametrize("dtype", ["f32", "f16", "c64"])
def test_fft(dtype):
    dumps = Path(os.environ["XLA_FLAGS"].removeprefix("--xla_dump_to="))
    (dumps / "9-program.txt").write_text("stablehlo.convert")
    (dumps / "10-program.txt").write_text(f"stablehlo.fft {dtype}")
    if dtype == "f16":
        os.abort()
