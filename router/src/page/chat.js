// The chat box. It streams from the ordinary API, and `return_timing` says who served each answer.

import { api, bar, element, find } from "./common.js";

/** How near the end a reader must be for the view to follow new text. */
const FOLLOW_PIXELS = 60;

const [messages, prompt, send, temperature] = ["#messages", "#prompt", "#send", "#temperature"].map(find);
const pictures = find("#pictures");
let conversation = [];
/** Set while an answer streams. */
let running = null;

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ;) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The answer was cut off.");
    const whole = (rest + value).split("\n\n");
    rest = whole.pop();
    // The rest are comments, which keep a silent stream open.
    for (const data of whole.filter((event) => event.startsWith("data: ")).map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

const duration = (ms) => (ms < 1000 ? `${+ms.toPrecision(3)} ms` : `${(ms / 1000).toFixed(2)} s`);

function receipt(timing, usage) {
  const stages = [
    ["queue", "Queue", "router", timing.queue_ms],
    ["prefill", timing.prefill_worker ? "Prefill and transfer" : "Prefill",
      timing.prefill_worker ?? timing.decode_workers[0], timing.prefill_ms],
    ["decode", "Decode", timing.decode_workers.join(" → "), timing.decode_ms],
  ];
  const total = timing.queue_ms + timing.prefill_ms + timing.decode_ms;
  const row = ([className, title, who, ms]) =>
    element("div", `stage ${className}`, title, element("span", "id", who), element("b", "", duration(ms)));
  const pace = timing.decode_ms ? `, ${Math.round((1000 * (usage.completion_tokens - 1)) / timing.decode_ms)}/s` : "";
  const tokens = `${usage.prompt_tokens} tokens in, ${usage.prompt_tokens_details.cached_tokens} cached` +
    ` · ${usage.completion_tokens} out${pace}`;
  return element("div", "receipt",
    bar(stages.map(([className, , , ms]) => [className, ms / total])), ...stages.map(row), element("div", "note", tokens));
}

function following(change) {
  const isAtEnd = messages.scrollHeight - messages.scrollTop - messages.clientHeight < FOLLOW_PIXELS;
  change();
  if (isAtEnd) messages.scrollTop = messages.scrollHeight;
}

function showAttached() {
  find("#attached").textContent = [...pictures.files].map((file) => file.name).join(", ");
  find("#attached").hidden = !pictures.files.length;
}

function detach() {
  pictures.value = "";
  showAttached();
}

const imagePart = (file) => new Promise((resolve, reject) => {
  const reader = new FileReader();
  reader.onload = () => resolve({ type: "image_url", image_url: { url: reader.result } });
  reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
  reader.readAsDataURL(file);
});

async function ask(question, signal) {
  const files = [...pictures.files];
  const [reasoning, text] = [element("div", "reasoning"), element("div", "text")];
  const waiting = element("p", "note waiting", "Waiting for the first token");
  const answer = element("div", "answer", waiting, reasoning, text);
  messages.append(element("div", "question", ...files.map((file) => element("div", "note", file.name)), question), answer);
  messages.scrollTop = messages.scrollHeight;
  const [turns, asked] = [conversation, { role: "user", content: question }];
  const request = {
    messages: [...turns, asked],
    temperature: temperature.value ? temperature.valueAsNumber : null,
    stream: true,
    stream_options: { include_usage: true },
    return_timing: true,
  };
  try {
    let timing;
    if (files.length) asked.content = [...await Promise.all(files.map(imagePart)), { type: "text", text: question }];
    const response = await api("v1/chat/completions", { method: "POST", body: JSON.stringify(request), signal });
    // Until here they stay attached, to be sent again.
    if (files.length) detach();
    for await (const { choices: [choice], usage } of events(response)) {
      timing ??= choice?.timing;
      following(() => {
        if (choice?.delta.reasoning_content) reasoning.append(choice.delta.reasoning_content);
        if (choice?.delta.content) text.append(choice.delta.content);
        if (reasoning.hasChildNodes() || text.hasChildNodes()) waiting.remove();
        if (choice?.finish_reason === "length") answer.append(element("p", "error", "Cut off at the limit on its length."));
        if (usage) answer.append(receipt(timing, usage));
      });
    }
  } catch (error) {
    // A network failure is a TypeError, whose message differs from browser to browser.
    const message = error instanceof TypeError ? "The router does not answer." : error.message;
    following(() => answer.append(signal.aborted ? element("p", "note", "Stopped") : element("p", "error", message)));
    // The question is in no history, so it goes back to where it can be sent again.
    if (!signal.aborted && !text.textContent) prompt.value = [question, prompt.value].filter(Boolean).join("\n");
  }
  waiting.remove();
  if (text.textContent) turns.push(asked, { role: "assistant", content: text.textContent });
}

find("#attach").onclick = () => pictures.click();
pictures.onchange = showAttached;

// The second click of a double click would find the button saying "Stop".
send.onclick = (event) => {
  if (event.detail > 1) event.preventDefault();
};

find("#ask").onsubmit = async (event) => {
  event.preventDefault();
  if (running) return running.abort();
  const question = prompt.value.trim();
  if (!question) return;
  [running, prompt.value, send.textContent] = [new AbortController(), "", "Stop"];
  await ask(question, running.signal);
  [running, send.textContent] = [null, "Send"];
};

prompt.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) send.click();
};

find("#clear").onclick = () => {
  running?.abort();
  conversation = [];
  detach();
  messages.replaceChildren();
};
