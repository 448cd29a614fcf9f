"""The classes that nnU-Net loads by name. Python imports this file at start-up, so it stays empty."""
