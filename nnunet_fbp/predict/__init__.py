"""Prediction: model loading, tiling, engines, export and batches."""
