"""Measuring a reconstruction kernel and filtering toward another. Arrays only."""
