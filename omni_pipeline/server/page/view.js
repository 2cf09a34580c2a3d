// What the page shows. Text from the server only ever becomes text, never markup.
import { STATES } from "./states.js";

const MOST_LINES = 500;
const NEAR_END_PX = 24;
const SPEAKERS = { user: "You: ", assistant: "Assistant: ", note: "Note: " };
const JOBS = { vad: "Turns", vpm: "Sight", apm: "Hearing", llm: "Words", tts: "Speech", flow: "Voice", vocoder: "Sound" };

export const $ = (id) => document.getElementById(id);

function element(tag, properties) {
  return Object.assign(document.createElement(tag), properties);
}

// A screen reader reads a live region again at every write, even of the same words.
function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export function showState(name, detail = "") {
  const [label, tone, advice] = STATES[name];
  setText($("state"), label);
  setText($("advice"), `${advice} ${detail}`.trim());
  if ($("state").dataset.tone !== tone) $("state").dataset.tone = tone;
  const wash = ["wait", "bad"].includes(tone) ? tone : "idle";
  if ($("advice").dataset.tone !== wash) $("advice").dataset.tone = wash;
  const locked = name === "token" || name === "wrongToken";
  if (!locked && $("unlock").contains(document.activeElement)) $("start").focus();
  $("unlock").hidden = !locked;
  if (locked) {
    $("token").focus();
    $("token").select();
  }
}

// A condition that lasts, with one line for each topic. No text says that it is over.
export function showNotice(topic, text = "") {
  const id = `notice-${topic}`;
  if (!text) return $(id)?.remove();
  setText($(id) ?? $("notices").appendChild(element("p", { id })), text);
}

export function showRunning(running) {
  setText($("start"), running ? "Stop" : "Start");
  if (running) return;
  if (document.activeElement === $("interrupt")) $("start").focus();
  $("interrupt").disabled = true;
  $("notices").replaceChildren();
  showLevel(0);
}

export function showLevel(level) {
  $("level").value = level;
  $("welcome").style.setProperty("--level", Math.min(level, 1));
}

export function showEngine({ name, stages, vision }) {
  $("engine").textContent = vision ? name : `${name}, no vision`;
  $("camera").disabled = $("sight").hidden = !vision;
  $("timings").hidden = false;
  $("stages").replaceChildren();
  for (const stage of stages) {
    const row = Object.assign($("stages").insertRow(), { id: `stage-${stage}` });
    const heading = row.appendChild(element("th", { scope: "row", textContent: JOBS[stage] ?? "" }));
    heading.append(element("small", { textContent: stage }));
    row.insertCell().append(element("div", { className: "bar" }));
    row.insertCell().textContent = "–";
  }
}

export function showNewConversation(engine) {
  showEngine(engine);
  $("transcript").replaceChildren();
  $("transcript").hidden = true;
  $("welcome").hidden = $("interrupt").disabled = false;
  for (const id of ["latency", "speech", "context"]) $(id).textContent = "–";
}

export function showMetrics({ stage_ms = {}, wall_clock_ms, kv_cache_length }) {
  const longest = Math.max(1000, ...Object.values(stage_ms));
  for (const [stage, ms] of Object.entries(stage_ms)) {
    const row = $(`stage-${stage}`);
    if (!row || (ms < 1 && row.lastChild.textContent !== "–")) continue; // the tail of work that is already shown
    row.querySelector(".bar").style.width = `${(100 * ms) / longest}%`;
    row.lastChild.textContent = `${Math.round(ms)} ms`;
  }
  if (wall_clock_ms) $("latency").textContent = `${Math.round(wall_clock_ms)} ms`;
  if (kv_cache_length) $("context").textContent = `${kv_cache_length} tokens`;
}

// The transcript follows its end, unless the reader has scrolled back.
function keepingPlace(change) {
  const log = $("transcript");
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < NEAR_END_PX;
  change();
  if (atEnd) log.scrollTop = log.scrollHeight;
}

export function addLine(speaker, text) {
  const line = element("p", { className: speaker });
  line.append(element("span", { className: "unseen", textContent: SPEAKERS[speaker] }), text);
  $("welcome").hidden = true;
  $("transcript").hidden = false;
  keepingPlace(() => {
    $("transcript").append(line);
    if ($("transcript").children.length > MOST_LINES) $("transcript").firstElementChild.remove();
  });
  return line;
}

export function addWords(line, text) {
  keepingPlace(() => line.append(text));
}

export function markInterrupted(line) {
  keepingPlace(() => line.classList.add("cut"));
}
