"""LangChain's and LiteLLM's default calls, as an app makes them: apps.py URL.

It runs in the clients' environment, which does not have valuetree.
"""

import os
import sys
from typing import Literal

os.environ |= {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LANGSMITH_TRACING": "false",
    "OPENAI_API_KEY": "unused",
    "OPENAI_BASE_URL": sys.argv[1],
    "OPENAI_API_BASE": sys.argv[1],
}

import litellm
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

litellm.telemetry = False
QUESTION = "What is the capital of France? Answer in one sentence."
CHAT = [{"role": "user", "content": QUESTION}]


class Capital(BaseModel):
    city: Literal["Paris", "Rome", "Oslo"]
    is_large: bool


def clock(zone: str) -> str:
    """The time in a zone."""
    return zone


def check_langchain():
    model = ChatOpenAI(model="gpt-4o-mini")
    answer = model.invoke(QUESTION)
    assert answer.content and answer.response_metadata["finish_reason"] == "stop", answer
    assert answer.response_metadata["model_name"] == "default"
    assert "".join(chunk.content for chunk in model.stream(QUESTION))
    capital = model.with_structured_output(Capital).invoke(QUESTION)
    assert isinstance(capital, Capital)
    with_tools = model.bind_tools([clock]).invoke(QUESTION)
    assert with_tools.content or with_tools.tool_calls
    print(f"LangChain: {answer.content!r}, a stream, {capital!r}, and a chat with tools")


def check_litellm():
    ask = {"model": "openai/my-model", "messages": CHAT}
    [choice] = litellm.completion(**ask).choices
    assert choice.message.content and choice.finish_reason == "stop", choice
    chunks = litellm.completion(**ask, stream=True, presence_penalty=0.5, frequency_penalty=0.5)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    [shaped] = litellm.completion(**ask, response_format=Capital).choices
    capital = Capital.model_validate_json(shaped.message.content)
    try:
        litellm.completion(**ask, max_tokens=10**6)
    except litellm.ContextWindowExceededError:
        print(
            f"LiteLLM: {choice.message.content!r}, a stream, {capital!r}, and the error for length"
        )
    else:
        raise AssertionError("a million tokens were taken to fit")


if __name__ == "__main__":
    check_langchain()
    check_litellm()
