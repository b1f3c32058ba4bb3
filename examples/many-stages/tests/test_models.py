import os
from pathlib import Path

from engine.attention import softmax


def test_the_model_picks_the_second_token():
    text = Path(os.environ["ROCM_CI_TEMP"], "weights.txt").read_text()
    chances = softmax([float(word) for word in text.split()])
    assert chances.index(max(chances)) == 1
