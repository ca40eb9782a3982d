# json_reward.py
"""A reward for JSON that fits its row's schema."""

import json

from jsonschema import Draft202012Validator
from referencing import Registry


def fits_schema(completions, schema, log_extra, **kwargs):
    """1 for a completion that is JSON and valid, and else 0. A schema is a JSON object or its text."""
    faults = [
        _fault(completion[0]["content"], own) for completion, own in zip(completions, schema, strict=True)
    ]
    log_extra("fault", faults)
    return [float(fault is None) for fault in faults]


def _fault(text, schema):
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return "no JSON"
    # With an empty registry, a schema cannot make the validator fetch a URL.
    validator = Draft202012Validator(
        json.loads(schema) if isinstance(schema, str) else schema, registry=Registry()
    )
    return next((error.message for error in validator.iter_errors(value)), None)
