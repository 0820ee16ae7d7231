"""Plans: pure maps from positions to rows, with no I/O. Start at `plan`.

Saved loader states resume into these orders, so **no value computed in this package may ever
change**. docs/reference/orders.md specifies them, and fixed vectors in the tests pin them.
"""
