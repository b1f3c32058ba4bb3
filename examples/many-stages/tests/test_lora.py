from engine.lora import adapted


def test_an_update_can_even_the_scores():
    assert adapted([1, 3], [1, 0], scale=2) == [0.5, 0.5]
