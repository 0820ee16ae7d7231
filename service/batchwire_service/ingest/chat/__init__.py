"""From a stored conversation to its text, and the spans of that text that are learned.

`messages` reads the forms in which conversations are saved, `template` renders them, and `turns`
finds the assistant's turns in the result. `formatter` joins the three, and needs Jinja, which is
optional. `encoder` then finds the tokens of each span.
"""
