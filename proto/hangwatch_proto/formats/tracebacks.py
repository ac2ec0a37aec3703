"""The lines of a Python traceback. Each reader says what may stand before and after them."""

HEADING = "Traceback (most recent call last"
FRAME = r'File ["“]([^"”\n]{1,500})["”], line (\d{1,9})(?:, in ?(\S*).{0,40})?'
"""Its groups are the file, the line and the function. Web pages curl quotes and drop `<module>`."""
