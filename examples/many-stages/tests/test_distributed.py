from engine.distributed import share_heads


def test_two_gpus_share_the_heads():
    assert share_heads(4) == [[0, 2], [1, 3]]
