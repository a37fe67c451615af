"""NumPy's functions on traced arrays.

A few have a rule in `translation.numpy`. Most are *composites*: plain NumPy code that runs on
proxies, and so gets its types and views from the methods and ufuncs that it is made of.

    dispatch    takes the calls that NumPy hands over
    application applies a rule to proxies
    shapes      the composites that make, join, split and rearrange arrays
    numerics    those that compute
    factories   `np.zeros` and the like, which NumPy does not hand over
"""
