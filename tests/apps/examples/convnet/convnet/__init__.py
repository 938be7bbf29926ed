"""PyTorch: a LeNet on colour images, with loaders, sampling and a mod."""
