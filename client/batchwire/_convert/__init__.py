"""From Arrow columns to arrays of their own. docs/reference/types.md has the rules.

A `Conversion` is made once for a schema. It decodes each frame once, into views, and then makes
each batch with a single copy of each of its values.
"""
