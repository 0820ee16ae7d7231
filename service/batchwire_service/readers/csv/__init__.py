"""CSV and TSV files. docs/data/csv.md gives the rules.

`dialect` finds a file's delimiter and header, `records` cuts it into blocks, and `fields` has Arrow
split those into columns of text. `values` says what text looks like and converts it, `types` turns
what was seen into a type for each column, and `reader` chains them.
"""

from batchwire_service.readers.csv.reader import Csv

__all__ = ["Csv"]
