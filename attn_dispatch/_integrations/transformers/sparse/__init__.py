"""Models whose indexer chooses a few keys for each query.

Their layers differ in projections, norms and rotations, which take linear memory and stay the model's. So a
layer's own forward() runs, on stand-ins for the parts that are quadratic: the indexer's scores, the mask,
and the latent's expansion to every head. That is exact only for code that we know, which `known.py` checks.
"""
