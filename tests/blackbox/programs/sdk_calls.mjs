// Calls each API through the official Node SDKs, whole and streamed, and prints what each said.
import { createRequire } from "node:module";

const require = createRequire(process.env.SDKS + "/");
const gpt = new (require("openai").OpenAI)();
const claude = new (require("@anthropic-ai/sdk").Anthropic)();
const ask = { model: "writer", messages: [{ role: "user", content: "Say hello." }], max_tokens: 20 };
const respond = { model: "writer", input: "Say hello.", max_output_tokens: 20 };

let streamed = "";
for await (const chunk of await gpt.chat.completions.create({ ...ask, stream: true })) {
  streamed += chunk.choices[0].delta.content ?? "";
}
let last;
for await (last of await gpt.responses.create({ ...respond, stream: true }));
console.log(
  JSON.stringify([
    (await gpt.chat.completions.create(ask)).choices[0].message.content,
    streamed,
    (await gpt.responses.create(respond)).output_text,
    last.response.output.at(-1).content[0].text,
    (await claude.messages.create(ask)).content[0].text,
    await claude.messages.stream(ask).finalText(),
  ]),
);
