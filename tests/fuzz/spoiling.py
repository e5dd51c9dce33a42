"""Spoils one value of a good JSON document, so that the rest still gets it past the first check."""

from copy import deepcopy

ODD_TEXTS = ("", " ", "\0", "a\0b", "\ud800", "\n", "../x", "/", "{", "{0}", "%s", "é" * 300, "😀")
ODD_NUMBERS = (0, 1, -1, 3, 64, 2**31, 2**63, 2**64, 10**30, 10**400, 0.5, 1e-320, 1e308, -1e308)
ODD_VALUES = (*ODD_TEXTS, *ODD_NUMBERS, None, True, [], [None], [[1]], {}, {"\0": {}})


def places(document, above=()):
    """The path of keys to every value."""
    found = []
    if isinstance(document, dict | list):
        for key in document if isinstance(document, dict) else range(len(document)):
            found += [(*above, key), *places(document[key], (*above, key))]
    return found


def spoil(document, place, chance):
    """A copy in which that value is gone, or is an odd one, most often of its own type."""
    parent = copy = deepcopy(document)
    *above, key = place
    for step in above:
        parent = parent[step]
    way = chance.random()
    if way < 0.1:
        del parent[key]
    else:
        alike = {str: ODD_TEXTS, int: ODD_NUMBERS, float: ODD_NUMBERS}.get(type(parent[key]))
        parent[key] = deepcopy(chance.choice(alike if alike and way < 0.8 else ODD_VALUES))
    return copy
