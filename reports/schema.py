"""The wire format as JSON Schema, for senders in other languages."""

from typing import Any

import msgspec

from .dialect import ALIASES
from .lenient_decode import MAX_SENT_LAYER_ROWS, RustDuration
from .types import MAX_COUNT, Report


def json_schema() -> dict[str, Any]:
    """What a report must be for the exporter to take all of it, with no warning."""
    _, parts = msgspec.json.schema_components([Report, RustDuration])
    parts = _as_on_the_wire(parts)
    for name in ("CacheResidencyReport", "CacheLayerResidencyStats"):
        parts[name]["properties"]["transfer_wait"]["anyOf"].append({"$ref": "#/$defs/RustDuration"})
    parts["CacheResidencyReport"]["properties"]["per_layer"]["anyOf"][0]["maxItems"] = MAX_SENT_LAYER_ROWS
    for (struct, alias), name in ALIASES.items():
        properties = parts[struct.__name__]["properties"]
        properties[alias] = {**properties[name], "description": f"Another name for {name}."}

    report = parts.pop("Report")
    report["properties"]["source"] = {**report["properties"]["source"]["anyOf"][0], "minLength": 1}
    report["properties"]["final"]["type"] = ["boolean", "null"]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **report, "required": ["source"], "$defs": parts}


def _as_on_the_wire(schema: Any) -> Any:
    """Widen the schema to what the decoder accepts: any unsigned 64-bit integer, and null as any map's value."""
    if isinstance(schema, list):
        return [_as_on_the_wire(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    schema = {key: _as_on_the_wire(value) for key, value in schema.items() if (key, value) != ("default", None)}
    if schema.get("type") == "integer":
        schema.update(minimum=0, maximum=MAX_COUNT)
    if schema.get("additionalProperties"):
        schema["additionalProperties"] = {"anyOf": [schema["additionalProperties"], {"type": "null"}]}
    return schema
