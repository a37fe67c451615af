"""Online reductions: a reduction, and those that depend on it over the same axes, in one pass.

    peak = max(x)                     the *leader*
    total = sum(exp(x - peak))        a *follower*, which must wait for all of x

Any run of terms can use a leader of its own, if the follower's result can be corrected later for
the true one. Both are then members of one state, which `symbolic.combiners` merges. The laws are:

    sum(exp(x - u))                   exp(x - u) = exp(x - v) * exp(v - u)
    min(where(x == u, place, last))   a run's places count if its own extreme equals u
    sum(x - u), sum((x - u)^2)        expanded about any other centre

Here u is computed from the leader alone, and is the same along the reduced axes. The follower's
own u enters only at the end, so its spelling decides the special values, as in two passes.

laws.py       finds them in the plain spelling
rewrite.py    replaces them by a state

Where x comes from a product, the first law makes a *cascade*, whose scores are never stored:

cascades.py      says what one is
placements.py    follows a product's axes through reshapes
normal_form.py   rewrites what it finds
division.py      divides one over its keys, for more blocks
separation.py    copies scores that are folded along both axes
"""
