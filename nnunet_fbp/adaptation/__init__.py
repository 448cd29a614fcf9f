"""Measuring scans' kernels, and filtering scans toward a reference's."""
