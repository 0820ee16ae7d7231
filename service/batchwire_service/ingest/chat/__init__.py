"""From a stored conversation to its text, and the spans of that text that are learned.

`messages` reads a row, `template` renders it, and `accounting` checks that the text has all that
was said. If it has not, `forms` offers the messages in other forms. `turns` finds the assistant's
turns in the text. `formatter` joins these, and needs Jinja, which is optional. `encoder` then finds
the tokens of each span, and `control` keeps messages from writing control tokens. `pairs`
finds the prompt of a preference pair.
"""
