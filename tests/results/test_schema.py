"""Run this file to rewrite the schema after a change to Result."""

import json
import re
from dataclasses import fields
from pathlib import Path

import jsonschema
import msgspec
import pytest
from report_samples import REAL_FILE, slower

import pytest_alma.results
from pytest_alma.results import results_file

DOCS = Path(__file__).parents[2] / "docs"
SCHEMA = DOCS / "results.schema.json"


def current_schema():
    schema = msgspec.json.schema(results_file.ResultsFile)
    for definition in schema["$defs"].values():
        # Python versions disagree on docstrings, and docs/reference/results.md says more.
        definition.pop("description", None)
    header = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "pytest-alma results, version 1"}
    return json.loads(json.dumps({**header, **schema}))


def test_the_published_schema_is_current():
    assert json.loads(SCHEMA.read_text()) == current_schema(), f"run: python {__file__}"


def test_the_schema_takes_real_output_and_refuses_a_wrong_field():
    schema = json.loads(SCHEMA.read_text())
    jsonschema.validate(json.loads(REAL_FILE.read_text()), schema)
    document = json.loads(results_file.dumps([slower(), *results_file.read(REAL_FILE)]))
    jsonschema.validate(document, schema)
    document["results"][0]["verdict"] = "sluggish"
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(document, schema)


def test_a_version_1_file_opens_whole():
    def kept(old, new):
        if isinstance(old, dict):
            return all(key in new and kept(value, new[key]) for key, value in old.items())
        return len(old) == len(new) and all(map(kept, old, new)) if isinstance(old, list) else old == new

    assert kept(json.loads(REAL_FILE.read_text()), json.loads(results_file.dumps(results_file.read(REAL_FILE))))


@pytest.mark.parametrize(
    "name",
    [
        "Result",
        "Latency",
        "Round",
        "Machine",
        "Source",
        "Comparison",
        "OperatorChange",
        "Arrivals",
        "RateRun",
        "Part",
        "Tried",
    ],
)
def test_every_field_is_documented(name):
    documented = set(re.findall(r"`(\w+)`", (DOCS / "reference/results.md").read_text(encoding="utf-8")))
    assert {field.name for field in fields(getattr(pytest_alma.results, name))} <= documented


if __name__ == "__main__":
    SCHEMA.write_text(json.dumps(current_schema(), indent=1) + "\n")
