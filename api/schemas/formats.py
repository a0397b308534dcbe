"""What each `format` of a string means for a grammar."""

NATIVE = frozenset(
    ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
)
"""llguidance enforces these itself."""
FREE = frozenset(
    ("path", "file-path", "directory-path", "new-path", "binary", "password", "text", "string", "")
)
"""These say what a string is for, and any string will do."""
IRREGULAR = frozenset(("regex", "json-string"))
"""These do constrain a string, but no pattern describes them."""

_HEX = "[0-9a-fA-F]"
_BYTE = "(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_IPV4 = rf"{_BYTE}(?:\.{_BYTE}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"
_UP_TO_THREE = f"(?:{_GROUP}(?::{_GROUP}){{0,2}})?"
_IPV6 = f"(?:{_GROUP}(?::{_GROUP}){{7}}|(?:{_GROUP}(?::{_GROUP}){{0,3}})?::{_UP_TO_THREE})"
_IPV4_RANGE = f"{_IPV4}/(?:3[0-2]|[12]?[0-9])"
_IPV6_RANGE = f"{_IPV6}/(?:12[0-8]|1[01][0-9]|[1-9]?[0-9])"
_EMAIL = r"[\w+-]+(?:\.[\w+-]+)*@(?:[A-Za-z0-9]+(?:-+[A-Za-z0-9]+)*\.)+[A-Za-z]{2,}"
_URI_LETTER = r"(?:[\w.~!$&'()*+,;=@/?-]|%[0-9A-Fa-f]{2})"
_URI_REST = f"(?:{_URI_LETTER}|:)*(?:#(?:{_URI_LETTER}|:)*)?"
_URI = f"[A-Za-z][A-Za-z0-9+.-]*:{_URI_REST}"
_URI_REFERENCE = f"{_URI}|{_URI_LETTER}*(?:#(?:{_URI_LETTER}|:)*)?"
_POINTER = "(?:/(?:[^~/]|~[01])*)*"


def _base64(letter: str) -> str:
    return f"(?:{letter}{{4}})*(?:{letter}{{2}}==|{letter}{{3}}=)?"


_BODIES = {
    **{
        f"uuid{v}": f"{_HEX}{{8}}-{_HEX}{{4}}-{v}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}"
        for v in range(1, 9)
    },
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    **dict.fromkeys(("ipv4network", "ipv4interface"), _IPV4_RANGE),
    **dict.fromkeys(("ipv6network", "ipv6interface"), _IPV6_RANGE),
    **dict.fromkeys(("ipvanynetwork", "ipvanyinterface"), f"{_IPV4_RANGE}|{_IPV6_RANGE}"),
    **dict.fromkeys(("base64", "byte"), _base64("[A-Za-z0-9+/]")),
    "base64url": _base64("[A-Za-z0-9_-]"),
    "jwt": r"eyJ[\w-]+\.[\w-]+\.[\w-]*",
    "idn-email": _EMAIL,
    "name-email": rf"{_EMAIL}|\w+(?: \w+)* <{_EMAIL}>",
    "idn-hostname": r"[A-Za-z0-9]+(?:(?:\.|-+)[A-Za-z0-9]+)*",
    **dict.fromkeys(("url", "iri", "multi-host-uri"), _URI),
    **dict.fromkeys(("uri-reference", "iri-reference"), _URI_REFERENCE),
    "uri-template": r"(?:[\w.~!$&()*+,;=:@/?#-]|\{[+#./;?&]?\w+\*?(?:,\w+\*?)*\})*",
    "json-pointer": _POINTER,
    "relative-json-pointer": f"(?:0|[1-9][0-9]*)(?:#|{_POINTER})",
    "fraction": r"-?[0-9]+(?:/[1-9][0-9]*|\.[0-9]+)?",
}
PATTERNS = {name: f"^(?:{body})$" for name, body in _BODIES.items()}
"""Formats that llguidance lacks. Each pattern matches the usual way to write one."""

KEY_PATTERNS = {
    "uuid": f"^{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}$",
    "date": "^[0-9]{4}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])"
    "|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)$",
    "email": f"^{_EMAIL}$",
    "ipv4": f"^{_IPV4}$",
    "ipv6": f"^{_IPV6}$",
    "uri": f"^{_URI}$",
}
"""llguidance takes only a pattern for an object's keys, so these native formats need one too."""
