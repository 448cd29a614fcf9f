"""What runs a network on one tile."""
