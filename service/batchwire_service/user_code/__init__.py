"""Users' own Python: finding it, seeding it, and turning its values into Arrow and back.

None of this imports torch or Pillow. It uses them only once the user's code has.
"""
