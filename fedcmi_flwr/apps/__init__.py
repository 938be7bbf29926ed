"""A user's Flower app as the recipe of a study. Nothing here imports torch.

In the launcher, `recipe` plans the study and `workers` deals out its runs. Each run is a fork of a
`host`, in which `federation` runs the app and `scoring` evaluates its models on every client.
"""
