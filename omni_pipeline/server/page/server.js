// Where the server is, its token, and how it is doing.
import { recall, remember } from "./storage.js";

const ANSWER_MS = 4000;
const LOOK_MS = 1000;
let token = recall("sessionStorage", "token");

export function setToken(value) {
  token = value;
  remember("sessionStorage", "token", value);
}

// Takes the token out of #token=..., so that it is not left on the screen. URLSearchParams would read + as a space.
export function takeTokenFromAddress() {
  const [, given] = location.hash.match(/^#token=(.*)/) ?? [];
  if (given === undefined) return;
  try {
    setToken(decodeURIComponent(given));
  } catch {
    setToken(given); // it holds a bare %
  }
  history.replaceState(null, "", location.pathname + location.search);
}

function address(route) {
  const url = new URL(route, location.href);
  if (token) url.searchParams.set("token", token);
  return url.href;
}

export function openSocket() {
  return new WebSocket(address("backend").replace(/^http/, "ws"));
}

export function pause() {
  return new Promise((done) => setTimeout(done, LOOK_MS));
}

// Resolves to the name of a state, with `engine` and `free_seats` if it is "ready" and a `detail` if it is "refused".
// A browser hides why a WebSocket was refused. A POST carries the same Origin, and its answer can be read.
export async function askServer() {
  try {
    const reply = await fetch(address("status"), { method: "POST", signal: AbortSignal.timeout(ANSWER_MS) });
    const body = await reply.json();
    if (reply.status === 401) return { state: token ? "wrongToken" : "token" };
    if (!reply.ok) return { state: "refused", detail: body.error.message };
    return { ...body, state: { ok: "ready", loading: "loading", checking: "loading" }[body.status] ?? "offline" };
  } catch (error) {
    return { state: error.name === "TimeoutError" ? "stalled" : "offline" };
  }
}
