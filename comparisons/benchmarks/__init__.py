"""The pieces of `speed.py`.

A section is a module whose `cases(scale)` maps each case's name to a function that measures it
and yields `Row`s.
"""
