"""Responses against the openai package's own types, and against the published schema."""

import json

import jsonschema
import pytest
from openai import pagination, types

TYPES = {
    "CreateCompletionResponse": types.Completion,
    "CreateChatCompletionResponse": types.chat.ChatCompletion,
    "CreateChatCompletionStreamResponse": types.chat.ChatCompletionChunk,
    "ListModelsResponse": pagination.SyncPage[types.Model],
}


def with_nulls(schema):
    """OpenAPI's `nullable`, as JSON Schema says it."""
    if isinstance(schema, list):
        return [with_nulls(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    rewritten = {key: with_nulls(value) for key, value in schema.items()}
    return {"anyOf": [rewritten, {"type": "null"}]} if schema.get("nullable") is True else rewritten


def check_type(name, response):
    if name == "ErrorResponse":
        types.ErrorObject.model_validate(response["error"], strict=True)
    else:
        TYPES[name].model_validate(response, strict=True)


@pytest.fixture(params=["types", "schema"])
def check(request):
    if request.param == "types":
        return check_type
    public_data = request.getfixturevalue("public_data")
    published = json.loads((public_data / "openai" / "openapi.json").read_text())
    components = with_nulls({"schemas": published["components"]["schemas"]})

    def validate(name, response):
        schema = {"$ref": f"#/components/schemas/{name}", "components": components}
        jsonschema.Draft202012Validator(schema).validate(response)

    return validate


def test_every_kind_of_response_fits(served, check):
    text = {"prompt": "a", "n": 2, "logprobs": 2, "return_values": True}
    chat = {"messages": [{"role": "user", "content": "a"}], "logprobs": True, "top_logprobs": 2}
    usage = {"stream_options": {"include_usage": True}}
    check("CreateCompletionResponse", served.ask(**text))
    check("CreateChatCompletionResponse", served.ask(**chat))
    for chunk in served.chunks(**chat, **usage):
        check("CreateChatCompletionStreamResponse", chunk)
    for chunk in served.chunks(**text, **usage):
        for choice in chunk["choices"]:  # The schema forgets that a stream has unfinished choices.
            choice["finish_reason"] = choice["finish_reason"] or "stop"
        check("CreateCompletionResponse", chunk)
    check("ListModelsResponse", served.http.get("/v1/models").json())
    check("ErrorResponse", served.post(prompt=None).json())
