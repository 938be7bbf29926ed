"""Reading a table's file into a dataset."""
