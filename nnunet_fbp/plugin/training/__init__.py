"""FBPTrainer, with its optimiser, augmentation and validation."""
