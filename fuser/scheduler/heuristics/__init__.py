"""Facts in, parameters out: `analysis.analyze`, and then `choice.choose`. Neither schedules.

    facts    analysis, axes, size_classes
    choices  choice, nests, reductions, crossings, tiling, machine; then cpu/ and gpu/

`windows` and `stencils`, `scatters` and `few_rows` have the facts and choices for their own kinds.

No choice can change a result, except by the order in which a sum is added.
"""
