"""How a file writes its fields, and rewriting them in the standard form of RFC 4180."""

import re
from dataclasses import dataclass
from functools import cached_property

# The null of Postgres, MySQL, Hive and ClickHouse.
ESCAPED_NULL = "\\N"

_CONTROLS = dict(zip(b"0bfnrtv", b"\0\b\f\n\r\t\v", strict=True))


@dataclass(frozen=True)
class Syntax:
    """How one file writes its fields.

    Attributes:
        quoting: Whether quotes enclose values. If not, every quote is text.
        escape: Whether a backslash escapes the character after it.
        is_padded: Spaces around an unquoted value are layout, as in `a, b`, and not text.
        nulls: The unquoted fields that are null in a text column.
        quotes_nulls: `""` is a null, and not an empty text.
    """

    delimiter: str
    quoting: bool = True
    escape: bool = False
    is_padded: bool = False
    nulls: tuple[str, ...] = ("",)
    quotes_nulls: bool = False

    @cached_property
    def special(self) -> re.Pattern[bytes]:
        """Finds a character that may need rewriting."""
        return re.compile(rb'"' if self.quoting else rb'["\\]')

    @cached_property
    def field(self) -> re.Pattern[bytes]:
        """Matches a field and the character that ends it, in the groups quoted, bare and end."""
        mark, pad = self._mark, self._pad
        if not self.quoting:
            forms = rb"(?P<quoted>(?!))|(?P<bare>%s)" % self._escaped_field
        else:
            # A quote that does not close a field is text, unless it has run on into another line.
            bare = rb"(?!%s\n)(?P<bare>[^%s\r\n]*+)" % (self._opened(rb"\n"), mark)
            forms = rb'%s"(?P<quoted>%s)"%s|%s' % (pad, self._inside(), pad, bare)
        return re.compile(rb"(?:%s)(?P<end>[%s\r\n])" % (forms, mark), re.DOTALL)

    @cached_property
    def unfinished(self) -> re.Pattern[bytes]:
        """Matches a field that is still open at the end of the data."""
        return re.compile(self._opened() if self.quoting else self._escaped_field, re.DOTALL)

    def standard(self, field: re.Match[bytes]) -> bytes:
        """Rewrites a match of `field` in the standard form."""
        quoted, bare, end = field.groups()
        if quoted is not None:
            return b'"%s"%s' % (_requoted(quoted) if self.escape else quoted, end)
        if not self.special.search(bare) or bare == ESCAPED_NULL.encode():
            return field[0]
        bare = bare.strip(b" \t") if self.is_padded else bare
        if not self.quoting:
            bare = re.sub(rb"(?s)\\(.)", lambda m: bytes([_CONTROLS.get(m[1][0], m[1][0])]), bare)
        elif self.escape:
            bare = re.sub(rb'\\(["\\])', rb"\1", bare)
        return enclosed(bare) + end

    def reads_as_escaped(self, data: bytes, start: int) -> bool:
        """Whether the record at `start` has `\\"`, and is well formed if that is an escape."""
        field = rb'"(?:[^"\\]|\\.)*+"|(?:[^"\\%s\r\n]|\\"?)*+' % self._mark
        record = rb"(?:(?:%s)%s)*+(?:%s)[\r\n]" % (field, self._mark, field)
        found = re.compile(record, re.DOTALL).match(data, start)
        return found is not None and b'\\"' in found[0].replace(b"\\\\", b"")

    def with_literal_quotes(self, data: bytes) -> bytes:
        """Encloses each field that has a quote in it, for a file in which quotes are text."""
        field = rb'(?<![^%s\r\n])[^"%s\r\n]*+"[^%s\r\n]*' % ((self._mark,) * 3)
        return re.sub(field, lambda m: enclosed(m[0].strip(b" \t" * self.is_padded)), data)

    @property
    def _mark(self) -> bytes:
        return re.escape(self.delimiter.encode())

    @property
    def _pad(self) -> bytes:
        return b"[%s]*+" % b" \t".replace(self.delimiter.encode(), b"")

    @property
    def _escaped_field(self) -> bytes:
        return rb"(?:[^%s\\\r\n]++|\\.)*+" % self._mark

    def _inside(self, stop: bytes = b"") -> bytes:
        """The pattern of what lies between a field's quotes, up to any character in `stop`."""
        if self.escape:
            return rb'(?:[^"\\%s]++|\\.|"")*+' % stop
        return rb'[^"%s]*+(?:""[^"%s]*+)*+' % (stop, stop)

    def _opened(self, stop: bytes = b"") -> bytes:
        return self._pad + b'"' + self._inside(stop)


def enclosed(text: bytes) -> bytes:
    return b'"%s"' % text.replace(b'"', b'""')


def _requoted(inside: bytes) -> bytes:
    """Undoes the escapes between a field's quotes. R leaves other backslashes as they are."""
    return re.sub(rb'\\(["\\\n])', lambda m: b'""' if m[1] == b'"' else m[1], inside)
