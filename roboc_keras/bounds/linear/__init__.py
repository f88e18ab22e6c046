"""Linear bounds and branching, in NumPy, for one example at a time.

`graph` rewrites a network as linear `maps` and elementwise `functions`. `crown` bounds every unit of it over
a `region`. `reduced` then keeps only the units that are not linear there, `dual` optimises bounds on that
small network, and `branching` splits it into cases.
"""
