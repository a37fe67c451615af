import os

# For the fuzzers, which run without conftest.py, and would crowd the user's programs out.
os.environ.setdefault("FUSER_CACHE_DIR", "")
