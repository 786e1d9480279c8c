# Written by scripts/write_stubs.py.
