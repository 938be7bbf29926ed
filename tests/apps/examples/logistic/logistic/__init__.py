"""scikit-learn: a logistic regression, with no randomness in its training."""
