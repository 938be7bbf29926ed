"""Ready studies, as TOML files that `fedcmi run NAME` finds."""
