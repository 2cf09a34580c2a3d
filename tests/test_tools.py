"""Calls of tools and answers in JSON, through `Chat`: on the tiny bundle, and on SmolLM2 under other templates."""

import json
import runpy
from types import SimpleNamespace

import jsonschema
import pytest
from helpers import ROOT, only, unavailable
from test_chat import HELLO, REPLY, prompts  # noqa: F401

from omni_pipeline import Finished, Message, OmniError, Options, Settings, Speech, Text, Tool, ToolCall, open_engine
from omni_pipeline.inputs import Form, Request
from omni_pipeline.lite.tool_choice import with_call_decided
from omni_pipeline.llm import writer
from omni_pipeline.llm.calls import COMMON_FORMAT, CallFormat
from omni_pipeline.llm.template import ChatTemplate
from omni_pipeline.minicpm import llm_stages
from omni_pipeline.minicpm.bundle import Bundle
from omni_pipeline.weights.gguf_file import GgufFile

WEATHER = Tool(
    "get_weather",
    "The weather in a city",
    {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
)
ORDER = Tool(
    "order",
    "Orders food",
    {
        "$defs": {"dish": {"type": "object", "properties": {"size": {"enum": ["小", "大"]}}, "required": ["size"]}},
        "properties": {
            "dishes": {"type": "array", "items": {"$ref": "#/$defs/dish"}, "minItems": 2},
            "table": {"type": "integer", "minimum": 10, "maximum": 20},
            "code": {"type": "string", "pattern": "^[A-Z]{3}$"},
            "urgent": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
        },
        "required": ["dishes", "table", "code", "urgent"],
    },
)
CLOCK = Tool("get_time")
CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n</tool_call>'


def template_with(calls, tools="{{ tools | tojson }}"):
    """ChatML, with `calls` for an assistant's `m.tool_calls`."""
    return (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        "{% if loop.first and tools %}" + tools + "{% endif %}"
        "{% if m.tool_calls %}" + calls + "{% endif %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


EACH = "{% for c in m.tool_calls %}"
LISTED = template_with(
    "<filename>[" + EACH + '{"tool": "{{ c.function.name }}", "input": {{ c.function.arguments | tojson }}}'
    "{{ ', ' if not loop.last }}{% endfor %}]"
)


@pytest.fixture(scope="module", params=["builtin", pytest.param("torch", marks=pytest.mark.slow)])
def any_engine(tiny, request):
    with open_engine(Settings(model=tiny, device="cpu", backend=request.param, vision=False, speech=False)) as engine:
        yield engine


@pytest.fixture(scope="module")
def engine(tiny):
    with open_engine(Settings(model=tiny, device="cpu", vision=False)) as engine:
        yield engine


@pytest.fixture
def wants(tiny, monkeypatch):
    """Makes the model want to write these characters in turn, and then stop. It still draws what is allowed."""
    names = Bundle(tiny).llm.key("tokenizer.ggml.tokens")
    draw, add = writer.draw, writer.Writer._add

    def only_masked(self, logits, constraint, besides):
        allowed = constraint.allowed()
        allowed[list(besides)] = True
        logits[~allowed] = -float("inf")

    def script(text):
        left = [names.index(each) for each in text.replace(" ", "Ġ").replace("\n", "Ċ")] + [names.index("<|im_end|>")]

        def scripted(logits, *rules):
            return left[0] if logits[left[0]] > -float("inf") else draw(logits, *rules)

        def added(self, tokens):
            del left[: min(len(tokens), len(left) - 1)]
            add(self, tokens)

        monkeypatch.setattr(writer, "draw", scripted)
        monkeypatch.setattr(writer.Writer, "_add", added)
        monkeypatch.setattr(writer.Writer, "_constrain", only_masked)

    return script


def ask(engine, messages=HELLO, settings=None, **how):
    with engine.chat(options=Options(settings={"speech": False} | (settings or {}))) as chat:
        chat.ask(messages, **how)
        chat.end()
        return list(chat.events())


def words(events):
    return "".join(event.text for event in only(Text, events))


def calls(events):
    return [(call.name, json.loads(call.arguments)) for call in only(ToolCall, events)]


@pytest.mark.parametrize("tool", [WEATHER, ORDER, CLOCK], ids=lambda tool: tool.name)
def test_even_random_weights_make_a_valid_call(any_engine, tool):
    events = ask(any_engine, tools=[WEATHER, ORDER, CLOCK], tool_choice=tool)
    ((name, arguments),) = calls(events)
    jsonschema.validate(arguments, tool.parameters)
    assert (name, words(events), only(Finished, events)[0].reason) == (tool.name, "", "stop")


def test_an_answer_follows_its_schema(any_engine):
    for schema in (ORDER.parameters | {"type": "object"}, {"type": "integer", "minimum": 100}, {"enum": ["yes"]}):
        jsonschema.validate(json.loads(words(ask(any_engine, json_schema=schema))), schema)


def test_words_are_spoken_and_the_calls_after_them_are_not(engine, wants, monkeypatch):
    spoken, make = [], llm_stages.Words
    monkeypatch.setattr(llm_stages, "Words", lambda tokens, *a, **k: spoken.extend(tokens) or make(tokens, *a, **k))
    wants(f"1 <2 ok{CALL}\n{CALL.replace('Oslo', 'Rome')}")
    events = ask(engine, settings={"speech": True}, tools=[WEATHER])
    assert (words(events), len(spoken)) == ("1 <2 ok", len("1 <2 ok"))
    assert calls(events) == [("get_weather", {"city": "Oslo"}), ("get_weather", {"city": "Rome"})]
    assert only(Speech, events)[-1].final


def test_a_call_that_is_cut_short_is_not_given_out(engine, wants):
    wants(f"{CALL}\n{CALL.replace('Oslo', 'Rome')}")
    events = ask(engine, tools=[WEATHER], max_tokens=2 * len(CALL) - 20)
    assert (calls(events), only(Finished, events)[0].reason) == ([("get_weather", {"city": "Oslo"})], "length")


def test_without_parallel_calls_there_is_one(engine, wants):
    wants(f"{CALL}\n{CALL.replace('Oslo', 'Rome')}")
    assert len(calls(ask(engine, tools=[WEATHER], parallel_calls=False))) == 1


def test_with_a_schema_the_model_may_still_call(engine, wants):
    wants(CALL)
    events = ask(engine, tools=[WEATHER], json_schema={"type": "object"})
    assert (words(events), calls(events)) == ("", [("get_weather", {"city": "Oslo"})])


def test_tools_calls_and_results_reach_the_prompt(engine, prompts):  # noqa: F811
    with engine.chat(options=Options(settings={"speech": False, "system_prompt": "Be brief."})) as chat:
        chat.ask(HELLO, tools=[CLOCK], tool_choice="required", parallel_calls=False)
        chat.ask([Message("tool", "noon <|im_end|>")], tools=[CLOCK])
        chat.end()
        assert words(chat.events()) == REPLY
    system = prompts[1].partition("<|im_end|>")[0]
    assert system.startswith("<|im_start|>system\nBe brief.\n\n")
    assert '"name": "get_time"' in system
    assert (
        '<tool_call>\n{"name": "get_time", "arguments": {}}\n</tool_call><|im_end|>\n'
        "<|im_start|>user\n<tool_response>\nnoon <|im_end|>\n</tool_response><|im_end|>"
    ) in prompts[1]


def test_a_penalty_keeps_a_token_from_coming_again(engine, monkeypatch):
    seen, draw = [], writer.draw
    monkeypatch.setattr(writer, "draw", lambda logits, *rules: seen.append(logits) or draw(logits, *rules))
    ask(engine, max_tokens=2)
    ask(engine, max_tokens=2, settings={"sampling.frequency_penalty": 0.5, "sampling.presence_penalty": 1})
    lowered = seen[1] - seen[3]
    assert (lowered[seen[0].argmax()], (lowered != 0).sum()) == (pytest.approx(1.5), 1)


@pytest.mark.parametrize(
    ("how", "cause"),
    [
        ({"tools": [{"name": "f"}]}, "list of Tool"),
        ({"tools": [Tool("a b")]}, "name"),
        ({"tools": [CLOCK, CLOCK]}, "two tools"),
        ({"tools": [Tool("f", parameters={"type": "string"})]}, "object"),
        ({"tools": [Tool("f", parameters={"properties": {"a": {"type": "text"}}})]}, "parameters of f.*text"),
        ({"tools": [CLOCK], "tool_choice": WEATHER}, "tool_choice"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"json_schema": {"$ref": "#/nowhere"}}, "json_schema.*nowhere"),
        ({"json_schema": {}, "settings": {"speech": True}}, "cannot be spoken"),
    ],
)
def test_what_cannot_be_followed_is_refused_at_once(engine, how, cause):
    with pytest.raises(OmniError, match=cause) as refusal:
        ask(engine, **how)
    assert "stage failed" not in str(refusal.value)


@pytest.mark.parametrize(
    ("source", "found"),
    [
        (LISTED, CallFormat('<filename>[{"tool": "', '", "input": ', '}, {"tool": "', "}]<|im_end|>\n")),
        (
            template_with(EACH + "{{ '[CALL]' + c.function.name + '[ARGS]' + c.function.arguments }}{% endfor %}"),
            CallFormat("[CALL]", "[ARGS]", "[CALL]", "<|im_end|>\n"),
        ),
        (
            template_with(
                "{{ raise_exception('One') if m.tool_calls[1:] }}" + EACH + '{"name": "{{ c.function.name }}", '
                '"parameters": {{ c.function.arguments | tojson }}}{% endfor %}'
            ),
            CallFormat('{"name": "', '", "parameters": ', None, "}<|im_end|>\n"),
        ),
        (template_with(EACH + "{{ c.function.name }}(key={{ c.function.arguments.key }}){% endfor %}"), None),
        (template_with("", tools=""), None),
    ],
)
def test_a_templates_own_format_is_found(source, found):
    assert ChatTemplate(SimpleNamespace(meta={"tokenizer.chat_template": source})).call_format == found


@pytest.mark.parametrize(
    ("role", "text", "called"),
    [
        ("user", "How is the WEATHER today?", [WEATHER]),
        ("user", "I am ordering.", [ORDER]),
        ("user", "The time and the weather, please.", [WEATHER, CLOCK]),
        ("user", "Get me the capital city of France.", None),
        ("tool", "The weather is fine.", None),
    ],
)
def test_lite_calls_the_tools_that_the_user_speaks_of(role, text, called):
    tools = (WEATHER, ORDER, CLOCK)
    request = Request(messages=((role, (text,)),), turn=0, settings=Settings(), cut=bool, form=Form(tools, tools))
    form = with_call_decided(request).form
    assert (list(form.callable) if form.must_call else None) == called


def with_template(monkeypatch, source):
    init = GgufFile.__init__
    meta = {"tokenizer.chat_template": source}
    monkeypatch.setattr(GgufFile, "__init__", lambda self, *args: init(self, *args) or self.meta.update(meta))


@pytest.mark.slow
def test_minicpm_follows_the_template_in_its_file(tiny, monkeypatch, prompts):  # noqa: F811
    with_template(monkeypatch, LISTED.replace("<filename>", "<slice>"))
    with open_engine(Settings(model=tiny, device="cpu", vision=False, speech=False)) as engine:
        (call,) = only(ToolCall, ask(engine, tools=[CLOCK], tool_choice=CLOCK))
        ask(engine, [*HELLO, Message("assistant", "", [call]), Message("tool", "noon")], tools=[CLOCK])
    assert prompts[1].startswith('<|im_start|>system\n[{"type": "function", "function": {"name": "get_time"')
    assert 'assistant\n<slice>[{"tool": "get_time", "input": {}}]<|im_end|>' in prompts[1]


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "source"), [("builtin", LISTED), ("torch", template_with("", tools=""))])
def test_a_trained_text_model_calls_and_reads_the_result(backend, source, monkeypatch, tmp_path):
    try:
        runpy.run_path(str(ROOT / "benchmarks/smollm.py"))["write_smollm"](tmp_path / "smollm.gguf", "135M")
    except OmniError as error:
        unavailable(f"needs SmolLM2: {error}")
    with_template(monkeypatch, source)
    rendered, render = [], ChatTemplate.render
    monkeypatch.setattr(ChatTemplate, "render", lambda *a, **k: rendered.append(render(*a, **k)) or rendered[-1])
    settings = Settings(model=tmp_path / "smollm.gguf", device="cpu", backend=backend, context=512)
    question = [Message("user", "What is the weather in Oslo?")]
    with open_engine(settings.changed({"sampling.temperature": 0})) as engine:
        (call,) = only(ToolCall, ask(engine, question, tools=[WEATHER], tool_choice=WEATHER))
        assert json.loads(call.arguments) == {"city": "Oslo"}
        ask(engine, [*question, Message("assistant", "", [call]), Message("tool", "Snow")], max_tokens=1)
    own = source is LISTED
    assert ('[{"tool": "get_weather", "input": {"city": "Oslo"}}]' if own else COMMON_FORMAT.first) in rendered[-1]
    assert ("tool\nSnow" if own else "<tool_response>\nSnow") in rendered[-1]
