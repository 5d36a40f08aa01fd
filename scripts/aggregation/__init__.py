"""The parts of compare_aggregation.py.

Packages from PyPI are imported inside the functions that use them. The script starts outside its
virtual environment, and a peer's process should not load the other engines before it is timed.
"""
