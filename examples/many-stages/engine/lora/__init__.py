from engine.attention import softmax


def adapted(scores, update, scale):
    return softmax([score + scale * change for score, change in zip(scores, update, strict=True)])
