import os


def share_heads(heads):
    """Deals the attention heads out to the GPUs that this process may use."""
    gpus = os.environ["ROCR_VISIBLE_DEVICES"].split(",")
    return [list(range(heads))[rank :: len(gpus)] for rank in range(len(gpus))]
