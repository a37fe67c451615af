"""The first kernel of a scheduled fusion. `statements.build_statements` is the way in.

loops, index     a loop for each LOOP group, and each tensor's indices within those
values           each tensor's element there, as a scalar expression
statements       where that is kept: in registers, or in one of the `arrays`
folds, scans     reductions of states, and scans within a tile
masks            the trips that add nothing, and so are skipped
legality         the schedules that are refused
"""
