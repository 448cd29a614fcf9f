"""nnU-Net's folders: a model's plans, labels and checkpoints, and the dataset that it learns from."""
