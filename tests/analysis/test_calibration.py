"""A quick version of `make calibrate`."""
