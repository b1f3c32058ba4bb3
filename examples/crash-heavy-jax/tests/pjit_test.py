import os


def test_mesh():
    assert len(os.environ["ROCR_VISIBLE_DEVICES"].split(",")) > 1
