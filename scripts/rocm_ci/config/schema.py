"""The config's JSON Schema, which gives editors completion."""

import json
from typing import Any

from rocm_ci.config.keys import CONFIG, JOB_KEYS, STAGE_KEYS


def json_schema() -> str:
    # Most keys are allowed in several places, and are spelled out only once.
    shared = {name: key.schema for name, key in (STAGE_KEYS | JOB_KEYS).items()}

    def refer(part: Any) -> Any:
        if isinstance(part, list):
            return [refer(item) for item in part]
        if not isinstance(part, dict):
            return part
        return {
            name: {"$ref": f"#/definitions/{name}"} if shared.get(name) == child else refer(child)
            for name, child in part.items()
        }

    heading = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "rocm-ci.yml"}
    return json.dumps({**heading, **refer(CONFIG.schema), "definitions": shared}, indent=1)
