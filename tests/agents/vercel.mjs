// Two turns with a tool, whole and streamed, at the SDK's default settings.
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [baseURL, name] = process.argv.slice(2);
const model = createOpenAI({ baseURL, apiKey: "none" })(name);
const weather = tool({
  description: "The weather in a city",
  inputSchema: z.object({ city: z.string() }),
  execute: async ({ city }) => `Sleet in ${city}`,
});

const answers = [];
for (const ask of [generateText, streamText]) {
  const messages = [];
  for (const content of ["First question", "Second question"]) {
    messages.push({ role: "user", content });
    const result = await ask({ model, messages, tools: { weather }, stopWhen: stepCountIs(3) });
    answers.push(await result.text);
    messages.push(...(await result.responseMessages));
  }
}
console.log(JSON.stringify(answers));
