"""XGBoost: trees that are bagged."""
