"""Times onchip beside other implementations of attention.

A *case* is one problem, and a *suite* a named list of them. An *entrant* is a call that is timed on a case: onchip's, a
variant of it, or a *peer*, which is another library's. In a *race*, the entrants take turns to run a *burst* of calls.
"""
