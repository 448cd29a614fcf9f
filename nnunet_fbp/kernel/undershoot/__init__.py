"""What a sharp kernel lost below the scanner's floor."""
