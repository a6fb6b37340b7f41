// Does five ordinary jobs with the Vercel AI SDK, as it comes: `node vercel.mjs MODEL`. Prints what each gave.
import { openai } from "@ai-sdk/openai";
import { generateText, Output, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const model = openai(process.argv[2]);
const hello = { role: "user", content: "Say hello" };
const weather = tool({ inputSchema: z.object({ city: z.string() }), execute: ({ city }) => `Rain in ${city}` });
const city = Output.object({ schema: z.object({ name: z.string() }) });

const first = await generateText({ model, system: "Be kind.", messages: [hello] });
console.log(
  JSON.stringify([
    first.text,
    await streamText({ model, messages: [hello, ...first.response.messages, hello] }).text,
    await streamText({ model, tools: { weather }, stopWhen: stepCountIs(3), prompt: "Check the weather" }).text,
    (await generateText({ model, output: city, prompt: "Name a city" })).output.name,
    (await generateText({ model, prompt: "Say hello" })).text,
  ]),
);
