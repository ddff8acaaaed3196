"""A tiny chat model for ``kvgauge serve-model``, and OpenAI's own client."""

from pathlib import Path

import openai

from tests.engine.support import save_with_tokenizer, tiny

TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.role == 'narrator' %}{{ raise_exception('there is no narrator') }}{% endif %}"
    "{{ message.content }}"
    "{% endfor %}{{ ending }}"
)


def save_chat_model(folder, model=None):
    """Its prompt is the text of the messages, at a token for each character. It never ends an answer by itself."""
    saved = save_with_tokenizer(model or tiny(), folder)
    Path(saved, "chat_template.jinja").write_text(TEMPLATE)
    return saved


def client_for(port):
    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0, http_client=http)


def said(text):
    return [{"role": "user", "content": text}]
