"""Reading files and objects into a dataset."""
