"""The server's side of training. Start with `fedavg.py`, and `hook.py`, which gathers the losses.

An aggregator (`interface.py`) is the rule of one run: `fedavg.py`, `local_only.py`,
`centralized.py`, `client_private.py`, `lbfgs.py`, or any Flower strategy by `flower.py`.
`registry.py` chooses.

Beneath them is a transport that plays many runs at once: `loop.py` goes through stacks of runs
(`stack.py`), `rounds.py` plays a stack's round, `placement.py` shares its tasks among the nodes,
and `exchange.py` sends them.
"""
