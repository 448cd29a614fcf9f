"""Reading, checking and writing scans. No other code knows their file formats."""
