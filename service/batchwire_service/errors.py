"""The server's errors. Each message is written for the user and names a remedy.

BatchwireError
|-- OptionError      a request or setting is wrong
|-- DataError        a dataset's files cannot be served
|-- NotFoundError    no such dataset
|-- NotReadyError    the dataset is being prepared, or the server is stopping
`-- LimitError       a limit would be passed
"""

from batchwire_proto.errors import BatchwireError


class DataError(BatchwireError):
    pass


class NotFoundError(BatchwireError):
    pass


class NotReadyError(BatchwireError):
    pass


class LimitError(BatchwireError):
    pass
