// Two turns with Vercel's AI SDK, each a tool loop. The second refers to the stored items of the first.
const { createOpenAI } = require("@ai-sdk/openai");
const { generateText, stepCountIs, streamText, tool } = require("ai");
const { z } = require("zod");

const [name, question, result] = process.argv.slice(2);
const cities = [];
const referred = [];

function recordingFetch(url, options) {
  const references = JSON.parse(options.body).input.filter((item) => item.type === "item_reference");
  referred.push(references.map((item) => item.id.split("_")[0]));
  return fetch(url, options);
}

function execute({ city }) {
  cities.push(city);
  return result;
}

async function main() {
  const model = createOpenAI({ fetch: recordingFetch })(name);
  const tools = { get_weather: tool({ inputSchema: z.object({ city: z.string() }), execute }) };
  const options = { model, tools, stopWhen: stepCountIs(3) };
  const asked = { role: "user", content: question };
  const first = await generateText({ ...options, messages: [asked] });
  const second = streamText({ ...options, messages: [asked, ...first.response.messages, asked] });
  console.log(JSON.stringify({ answers: [first.text, await second.text], cities, referred }));
}

main();
