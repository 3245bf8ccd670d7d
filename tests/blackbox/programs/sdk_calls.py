"""Calls each API through the official Python SDKs, whole and streamed, and prints what each said."""

import json

import anthropic
import openai

gpt, claude = openai.OpenAI(), anthropic.Anthropic()
ask = {"model": "writer", "messages": [{"role": "user", "content": "Say hello."}], "max_tokens": 20}
respond = {"model": "writer", "input": "Say hello.", "max_output_tokens": 20}
said = [
    gpt.chat.completions.create(**ask).choices[0].message.content,
    "".join(chunk.choices[0].delta.content or "" for chunk in gpt.chat.completions.create(**ask, stream=True)),
    gpt.responses.create(**respond).output_text,
    list(gpt.responses.create(**respond, stream=True))[-1].response.output_text,
    claude.messages.create(**ask).content[0].text,
]
with claude.messages.stream(**ask) as stream:
    said.append(stream.get_final_text())
assert claude.messages.count_tokens(model="writer", messages=ask["messages"]).input_tokens > 0
assert [model.id for model in gpt.models.list()] == [model.id for model in claude.models.list()] == ["writer"]
print(json.dumps(said))
