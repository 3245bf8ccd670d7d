"""A scripted model provider that speaks each API, streamed or whole."""

import json
from dataclasses import dataclass

EVENT_STREAM = {"content-type": "text/event-stream"}


@dataclass
class Turn:
    """What the model says. The usage is 100 tokens in, of which 40 are cached, and 20 out, of which 5 are reasoning."""

    text: str = "hello"
    tool: str = None
    arguments: object = None


def event(data, named=False):
    return (f"event: {data['type']}\n" if named else "").encode() + f"data: {json.dumps(data)}\n\n".encode()


def chat(request, turn):
    usage = {"prompt_tokens": 100, "completion_tokens": 20, "total_tokens": 120}
    usage |= {"prompt_tokens_details": {"cached_tokens": 40}, "completion_tokens_details": {"reasoning_tokens": 5}}
    message = {"role": "assistant", "content": turn.text}
    if turn.tool:
        call = {
            "index": 0,
            "id": "call_1",
            "type": "function",
            "function": {"name": turn.tool, "arguments": json.dumps(turn.arguments)},
        }
        message = {"role": "assistant", "tool_calls": [call]}
    base, reason = {"id": "c1", "created": 1, "model": "served-model"}, "tool_calls" if turn.tool else "stop"
    if not request.get("stream"):
        return base | {
            "object": "chat.completion",
            "choices": [{"index": 0, "message": message, "finish_reason": reason}],
            "usage": usage,
        }
    base["object"] = "chat.completion.chunk"
    chunks = [
        base | {"choices": [{"index": 0, "delta": delta, "finish_reason": end}]}
        for delta, end in [(message, None), ({}, reason)]
    ]
    if request.get("stream_options", {}).get("include_usage"):
        chunks.append(base | {"choices": [], "usage": usage})
    return [*map(event, chunks), b"data: [DONE]\n\n"]


def responses(request, turn):
    usage = {"input_tokens": 100, "output_tokens": 20, "total_tokens": 120}
    usage |= {"input_tokens_details": {"cached_tokens": 40}, "output_tokens_details": {"reasoning_tokens": 5}}
    part = {"type": "output_text", "text": turn.text, "annotations": []}
    item = {"type": "message", "id": "m1", "role": "assistant", "status": "completed", "content": [part]}
    if isinstance(turn.arguments, str):
        item = {"type": "custom_tool_call", "id": "t1", "call_id": "call_1", "name": turn.tool, "input": turn.arguments}
    elif turn.tool:
        item = {
            "type": "function_call",
            "id": "t1",
            "call_id": "call_1",
            "name": turn.tool,
            "arguments": json.dumps(turn.arguments),
        }
    whole = {
        "id": "r1",
        "object": "response",
        "created_at": 1,
        "model": "served-model",
        "status": "completed",
        "output": [item],
        "usage": usage,
    }
    if not request.get("stream"):
        return whole
    events = [
        {"type": "response.created", "response": whole | {"status": "in_progress", "output": [], "usage": None}},
        {"type": "response.output_item.added", "output_index": 0, "item": item},
        {"type": "response.output_item.done", "output_index": 0, "item": item},
        {"type": "response.completed", "response": whole},
    ]
    return [event(data, named=True) for data in events]


def messages(request, turn):
    usage = {
        "input_tokens": 60,
        "cache_read_input_tokens": 40,
        "output_tokens": 20,
        "output_tokens_details": {"thinking_tokens": 5},
    }
    block, empty, delta = {"type": "text", "text": turn.text}, {"text": ""}, {"type": "text_delta", "text": turn.text}
    if turn.tool:
        block, empty = {"type": "tool_use", "id": "toolu_1", "name": turn.tool, "input": turn.arguments}, {"input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(turn.arguments)}
    reason = "tool_use" if turn.tool else "end_turn"
    whole = {
        "id": "m1",
        "type": "message",
        "role": "assistant",
        "model": "served-model",
        "content": [block],
        "stop_reason": reason,
        "usage": usage,
    }
    if not request.get("stream"):
        return whole
    events = [
        {
            "type": "message_start",
            "message": whole | {"content": [], "stop_reason": None, "usage": usage | {"output_tokens": 1}},
        },
        {"type": "content_block_start", "index": 0, "content_block": block | empty},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {
            "type": "message_delta",
            "delta": {"stop_reason": reason},
            "usage": {"output_tokens": 20, "input_tokens": None},
        },
        {"type": "message_stop"},
    ]
    return [event(data, named=True) for data in events]


def embeddings(*_):
    data = [{"object": "embedding", "index": 0, "embedding": [0.5, 0.25]}]
    return {"object": "list", "model": "served-model", "data": data, "usage": {"prompt_tokens": 7, "total_tokens": 7}}


APIS = {
    "completions": chat,
    "responses": responses,
    "messages": messages,
    "embeddings": embeddings,
    "count_tokens": lambda *_: {"input_tokens": 42},
}


def content(exchange, turn=None):
    return APIS[exchange.path.split("?")[0].rsplit("/", 1)[1]](exchange.seen.json, turn or Turn())


def answer(exchange, turn=None):
    said = content(exchange, turn)
    exchange.stream(said, EVENT_STREAM) if isinstance(said, list) else exchange.reply(said)


PRICE = {"input_per_mtok": 2, "cached_input_per_mtok": 0.5, "output_per_mtok": 10, "reasoning_per_mtok": 20}
# 60 × 2 + 40 × 0.5 + 15 × 10 + 5 × 20 millionths of a dollar.
TURN_USD = "0.00039"


def route(server, **changes):
    apis = ["chat_completions", "responses", "anthropic_messages", "embeddings"]
    return {
        "api_mode": apis,
        "base_url": f"{server.url}/v1",
        "model": "real-model",
        "credential": "key",
        "price": PRICE,
        **changes,
    }


def configure(chia, *servers, routes=None, credential=(), **section):
    key = {"kind": "env", "variable": "TEST_TOKEN", "hosts": [server.host for server in servers], **dict(credential)}
    egress = {"credentials": {"key": key}, **section.pop("egress", {})}
    chia.config(egress=egress, models=routes or {"writer": route(servers[0])}, **section)
