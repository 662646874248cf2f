"""Sampling, augmentation, assignment, loss and the training loop."""
