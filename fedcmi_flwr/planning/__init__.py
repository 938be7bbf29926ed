"""The plan for our federation of a torch model: all that is known before the first round."""
