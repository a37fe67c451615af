"""Everything that the owner of a GPU should run, within a time limit.

`steps` lists the work, and `session` runs it in processes of their own. `plugin` is loaded into
pytest, and `record` writes the file of kernels and times.
"""
