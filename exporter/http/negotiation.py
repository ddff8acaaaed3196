"""Choosing the format and the compression of the metrics page from a request's headers."""

OPENMETRICS = "application/openmetrics-text; version=1.0.0; charset=utf-8"
TEXT_1 = "text/plain; version=1.0.0; charset=utf-8; escaping=underscores"
TEXT = "text/plain; version=0.0.4; charset=utf-8"

_OFFERS = {
    ("application/openmetrics-text", "1.0.0"): OPENMETRICS,
    ("application/openmetrics-text", None): OPENMETRICS,
    ("text/plain", "1.0.0"): TEXT_1,
    ("text/plain", "0.0.4"): TEXT,
    ("text/plain", None): TEXT,
    ("text/*", None): TEXT,
    ("*/*", None): TEXT,
}


def _preferences(header: str) -> list[tuple[str, dict[str, str]]]:
    """The items of an Accept or Accept-Encoding header, most preferred first, without those that have q=0."""
    weighted = []
    for item in header.lower().split(","):
        name, *rest = (part.strip() for part in item.split(";"))
        parameters = {key.strip(): value.strip(' "') for key, _, value in (part.partition("=") for part in rest)}
        try:
            weight = float(parameters.get("q", 1))
        except ValueError:
            continue
        if weight > 0:
            weighted.append((weight, name, parameters))
    return [(name, parameters) for _, name, parameters in sorted(weighted, key=lambda item: -item[0])]


def choose_content_type(accept: str) -> str:
    offers = (_OFFERS.get((name, parameters.get("version"))) for name, parameters in _preferences(accept))
    return next(filter(None, offers), TEXT)


def accepts_gzip(accept_encoding: str) -> bool:
    return any(name == "gzip" for name, _ in _preferences(accept_encoding))
