"""An app laid out as Flower's PyTorch quickstart is."""
