"""From a scan to a network's input, for training and prediction alike."""
