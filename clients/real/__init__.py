"""A real node, which is one site with its own file. It alone decides what leaves it.

`site.py` has its settings, its secret and its log. `catalog.py` reads its file, `node.py` trains
and scores, and `queries.py` answers what the server asks before and after the rounds.
"""
