"""Linear bounds and branching, in NumPy, for one example at a time.

`lowering` rewrites a network as a `graph` of linear `maps` and elementwise `functions`. `crown` bounds every
unit of it. `reduced` then keeps only the units that are not linear near the image, `dual` optimises bounds on
that small network, and `branching` splits it into cases or hands it to `integer`.
"""
