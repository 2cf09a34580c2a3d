"""How often a model chooses the right tool, or rightly none, and how often it then passes the result on.

The requests and their answers are model-written.
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from omni_pipeline import Engine, Message, Settings, Text, Tool, ToolCall, open_engine


def tool(name: str, description: str, parameter: str, kind: str = "string") -> Tool:
    schema = {"type": "object", "properties": {parameter: {"type": kind}}, "required": [parameter]}
    return Tool(name, description, schema)


TOOLS = [
    tool("track_order", "Find out where an order is", "order_number", "integer"),
    tool("play_music", "Play music by an artist", "artist"),
    tool("stock_price", "Get the current price of a company's stock", "company"),
    tool("turn_on_light", "Turn on the light in a room", "room"),
]
# By tool: requests, each with the argument that it should give.
WANTED: dict[str, dict[str, object]] = {
    "track_order": {
        "Where is order 5521?": 5521,
        "Has my order 88 shipped yet?": 88,
        "Track order number 1204, please.": 1204,
        "I am still waiting for package 730.": 730,
    },
    "play_music": {
        "Play some Mozart.": "Mozart",
        "I want to hear Adele.": "Adele",
        "Can you put on a song by Queen?": "Queen",
        "Play music by Miles Davis.": "Miles Davis",
    },
    "stock_price": {
        "What is the stock price of Apple?": "Apple",
        "How are Toyota shares doing?": "Toyota",
        "What is Siemens trading at?": "Siemens",
        "Check the price of Nokia stock.": "Nokia",
    },
    "turn_on_light": {
        "Turn on the kitchen light.": "kitchen",
        "It is too dark in the bedroom.": "bedroom",
        "Switch on the lamp in the office.": "office",
        "Lights on in the garage, please.": "garage",
    },
}
NO_TOOL = [
    "Hi there.",
    "What is the capital of Spain?",
    "Who wrote Hamlet?",
    "Thank you, goodbye.",
    "What is two plus three?",
    "Explain what a volcano is.",
    "How are you today?",
    "When did Mozart die?",
]
# By tool: a result, and the word of it that the answer should hold.
RESULTS = {
    "track_order": ('{"status": "at the depot", "town": "Dundee"}', "Dundee"),
    "play_music": ("Playing the album Greatest Hits", "Greatest Hits"),
    "stock_price": ('{"price": 63, "currency": "EUR"}', "63"),
    "turn_on_light": ("Failed: the hub is offline", "offline"),
}
_MOST_TOKENS = 40  # enough for a call, and for words that turn into one


def first_call(engine: Engine, request: str) -> ToolCall | None:
    with engine.chat() as chat:
        chat.ask([Message("user", request)], tools=TOOLS, max_tokens=_MOST_TOKENS, parallel_calls=False)
        chat.end()
        return next((event for event in chat.events() if isinstance(event, ToolCall)), None)


def passes_result_on(engine: Engine, request: str, call: ToolCall) -> bool:
    result, word = RESULTS[call.name]
    messages = [Message("user", request), Message("assistant", "", [call]), Message("tool", result)]
    with engine.chat() as chat:
        chat.ask(messages, tools=TOOLS, max_tokens=_MOST_TOKENS)
        chat.end()
        answer = "".join(event.text for event in chat.events() if isinstance(event, Text))
    print(f"{'':40}{answer!r}")
    return word.lower() in answer.lower() and "<tool_" not in answer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", type=Path, help="lite, unless one is named")
    settings = Settings(model=parser.parse_args().model, speech=False, vision=False)
    right = exact = wrong = passed_on = 0
    with open_engine(settings) as engine:
        for name, requests in WANTED.items():
            for request, value in requests.items():
                call = first_call(engine, request)
                print(f"{request:40}{f'{call.name} {call.arguments}' if call else 'words'}")
                if call and call.name == name:
                    right += 1
                    passed_on += passes_result_on(engine, request, call)
                    exact += [str(each).lower() for each in json.loads(call.arguments).values()] == [str(value).lower()]
                elif call:
                    wrong += 1
        needless = sum(first_call(engine, request) is not None for request in NO_TOOL)
    count = sum(map(len, WANTED.values()))
    print(
        f"of {count} requests for a tool: {right} got the right one ({exact} with the right argument), {wrong} another"
    )
    print(f"of those {right} calls: {passed_on} had their result passed on")
    print(f"of {len(NO_TOOL)} that need none: {needless} got a call")


if __name__ == "__main__":
    main()
