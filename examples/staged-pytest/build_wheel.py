"""Stands in for a long build: packs src/chips.py into a wheel, with no download."""

from pathlib import Path
from zipfile import ZipFile

files = {
    "chips.py": Path("src/chips.py").read_text(),
    "chips-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: chips\nVersion: 1.0\n",
    "chips-1.0.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
}
record = "chips-1.0.dist-info/RECORD"
files[record] = "".join(f"{name},,\n" for name in [*files, record])
Path("dist").mkdir(exist_ok=True)
with ZipFile("dist/chips-1.0-py3-none-any.whl", "w") as wheel:
    for name, text in files.items():
        wheel.writestr(name, text)
