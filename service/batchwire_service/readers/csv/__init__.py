"""CSV and TSV files. docs/reference/formats.md gives the rules.

`dialect` finds a file's header and its `syntax`. `records` cuts the file into blocks, which
`escapes` and `non_rows` check, and `fields` has Arrow split those into columns. `values` says what
text looks like and converts it, `types` chooses each column's type, and `reader` chains them all.
"""

from batchwire_service.readers.csv.reader import Csv

__all__ = ["Csv"]
