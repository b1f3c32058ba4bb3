import os

VERSION = "1.0"


def count():
    return len(os.environ["ROCR_VISIBLE_DEVICES"].split(","))


def prints_from_kernels():
    return os.environ.get("CHIPS_DEBUG_PRINT") == "1"
