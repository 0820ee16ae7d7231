"""From a stored conversation to its text, and the spans of that text that are learned.

`messages` reads the forms in which conversations are saved, `template` renders them, `turns` finds
the assistant's turns in the result, and `formatter` joins the three. The last three import Jinja,
which is optional.
"""
