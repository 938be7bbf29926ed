"""What a study is: its keys, its file, its seeds, its users' code and its identity."""
