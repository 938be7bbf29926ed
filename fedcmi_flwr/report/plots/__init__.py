"""The report's figures. `choice` decides which of them a study gets."""
