from engine import blocks_for


def test_a_partial_block_counts():
    assert [blocks_for(tokens) for tokens in (0, 16, 17)] == [0, 1, 2]
