"""Reads its own files, and writes its model into the working folder."""
