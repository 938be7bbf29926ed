"""Where our federation of a torch model trains. `model_recipe` chooses between two engines.

The `local` engine calls the clients in this process and its `forks`. The `flower` engine is a
`simulation`, here or on a Ray `cluster`, or a `deployment` on real nodes.
"""
