"""From files to files: one module for each command that needs more than one call."""
