"""Scans, files and models that the tests make for themselves."""
