"""Chat templates differ in whether a message's content is a string or a list of parts."""

from types import SimpleNamespace

import pytest

from omni_pipeline.llm.template import ChatTemplate

LOOP = "{% for p in m.content %}{% if p.type == 'text' %}{{ p.text }}{% endif %}{% endfor %}"
MESSAGES = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello"), ("user", "Why?")]


def prompt(source):
    template = ChatTemplate(SimpleNamespace(meta={"tokenizer.chat_template": source}))
    return template.render(messages=[template.message(role, text) for role, text in MESSAGES])


@pytest.mark.parametrize(
    "content",
    [
        "{{ m.content }}",
        "{{ '' + m.content }}",
        LOOP,
        "{{ m.content[0]['text'] }}",
        "{{ '' + m.content[0].text }}",
        "{{ m.content | selectattr('type', 'equalto', 'text') | map(attribute='text') | join }}",
        "{% if m.content is string %}{{ m.content }}{% else %}parts{% endif %}",
        "{% if m.role == 'user' %}" + LOOP + "{% else %}{{ m.content }}{% endif %}",
        "{% if m.role == 'system' %}" + LOOP + "{% else %}{{ '' + m.content }}{% endif %}",
    ],
)
def test_every_message_arrives_however_the_template_reads_it(content):
    source = "{% for m in messages %}[{{ m.role }}]" + content + "{% endfor %}"
    assert prompt(source) == "[system]Be brief.[user]Hi[assistant]Hello[user]Why?"


def test_the_shared_template_that_loops_over_parts(shared):
    assert "user\nWhy?<|im_end|>" in prompt((shared / "inputs/field/loop-over-parts.jinja").read_text())
