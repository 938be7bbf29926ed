"""Local training and per-sample losses. Only `app` knows of Flower."""
