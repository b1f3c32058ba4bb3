from engine.attention import softmax


def test_large_scores_do_not_overflow():
    assert softmax([1000, 1000]) == [0.5, 0.5]
