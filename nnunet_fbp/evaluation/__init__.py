"""Metrics, statistics and pictures."""
