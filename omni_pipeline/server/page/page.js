// One duplex conversation over /backend. Text from the server only ever becomes textContent.
import { Camera, Speaker, encodeSound, openMicrophone } from "./devices.js";

const PACKET_MS = 100;
const MOST_LINES = 500;
const SLOW_MS = 5000;
const $ = (id) => document.getElementById(id);
const camera = new Camera($("preview"));
let call = null;

function showState(state) {
  $("state").textContent = $("state").dataset.state = state;
}

function showNotice(text) {
  $("notice").textContent = text;
  $("notice").hidden = !text;
}

function addLine(speaker) {
  const line = Object.assign(document.createElement("p"), { className: speaker });
  $("hint")?.remove();
  $("transcript").append(line);
  if ($("transcript").children.length > MOST_LINES) $("transcript").firstElementChild.remove();
  return line;
}

function write(line, text) {
  line.textContent += text;
  $("transcript").scrollTop = $("transcript").scrollHeight;
}

function listStages(names) {
  $("stages").replaceChildren();
  for (const name of names) {
    const row = Object.assign($("stages").insertRow(), { id: `stage-${name}` });
    row.append(Object.assign(document.createElement("th"), { textContent: name }));
    row.insertCell().append(Object.assign(document.createElement("div"), { className: "bar" }));
    row.insertCell().textContent = "–";
  }
}

function showMetrics({ stage_ms = {}, wall_clock_ms, kv_cache_length }) {
  const longest = Math.max(1000, ...Object.values(stage_ms));
  for (const [name, ms] of Object.entries(stage_ms)) {
    const row = $(`stage-${name}`);
    if (ms < 1 && row.lastChild.textContent !== "–") continue; // the tail of work that is already shown
    row.querySelector(".bar").style.width = `${(100 * ms) / longest}%`;
    row.lastChild.textContent = `${Math.round(ms)} ms`;
  }
  if (wall_clock_ms) $("latency").textContent = `${Math.round(wall_clock_ms)} ms`;
  if (wall_clock_ms > SLOW_MS) showNotice(`The server is ${Math.round(wall_clock_ms / 1000)} s behind the microphone.`);
  if (kv_cache_length) $("context").textContent = `${kv_cache_length} tokens`;
}

class BrowserCall {
  speaker = new Speaker();
  packets = [];
  frameMs = 0; // known once the session exists
  line = null; // the assistant's open turn
  turn = null; // its response_id
  muted = null; // a turn that the button cut off, whose last pieces may still be on their way

  async open() {
    showNotice("");
    showState("connecting");
    $("start").textContent = "Stop";
    $("prompt").disabled = true;
    try {
      this.closeMicrophone = await openMicrophone((packet) => this.hear(packet));
    } catch (error) {
      return this.close(`No microphone: ${error.message}`);
    }
    if (call !== this) return this.closeMicrophone();
    const url = new URL("backend", location.href.replace(/^http/, "ws"));
    const token = new URLSearchParams(location.hash.slice(1)).get("token");
    if (token) url.searchParams.set("token", token);
    const payload = { mode: "full_duplex", transcribe: true, system_prompt: $("prompt").value.trim() || undefined };
    this.socket = Object.assign(new WebSocket(url), {
      onopen: () => this.send({ type: "session.init", payload }),
      onmessage: ({ data }) => this.receive(JSON.parse(data)),
      onclose: () => this.close(this.frameMs
        ? "The connection was lost."
        : "The server is down or refused this page. If it has a token, add #token=TOKEN to the address."),
    });
  }

  close(notice) {
    if (call !== this) return;
    call = null;
    if (this.socket) Object.assign(this.socket, { onmessage: null, onclose: null }).close();
    this.closeMicrophone?.();
    this.speaker.close();
    camera.close();
    $("camera").checked = $("prompt").disabled = false;
    $("interrupt").disabled = true;
    $("level").value = 0;
    $("start").textContent = "Start";
    showState("stopped");
    showNotice(notice);
  }

  send(message) {
    if (this.socket.readyState === WebSocket.OPEN) this.socket.send(JSON.stringify(message));
  }

  hear(packet) {
    $("level").value = Math.sqrt(Math.max(...packet.map(Math.abs)));
    if (!this.frameMs) return;
    showState(this.speaker.playing ? "speaking" : "listening");
    if (this.packets.push(packet) * PACKET_MS < this.frameMs) return;
    const input = { audio: encodeSound(this.packets.splice(0)), video_frames: camera.pictures() };
    this.send({ type: "input.append", input });
  }

  interrupt() {
    if (!this.frameMs) return;
    this.muted = this.turn;
    this.endTurn(true);
    this.send({ type: "input.append", input: { audio: "", force_listen: true } });
  }

  endTurn(interrupted) {
    if (interrupted) {
      this.line?.classList.add("cut");
      this.speaker.flush();
    }
    this.line = null;
  }

  receive(event) {
    showMetrics(event.metrics ?? {});
    if (event.notices?.length) showNotice(event.notices.join("\n"));
    if (event.type === "session.created") this.begin(event.engine);
    else if (event.type === "session.closed") this.close(event.diagnostic?.message ?? `Closed: ${event.reason}`);
    else if (event.type === "input.transcript") write(addLine("user"), event.text);
    else if (event.kind === "listen") this.endTurn(event.interrupted);
    else if (event.response_id !== this.muted) this.say(event);
  }

  begin({ name, stages, frame_ms, vision }) {
    this.frameMs = frame_ms;
    listStages(stages);
    $("engine").textContent = vision ? name : `${name}, no vision`;
    $("interrupt").disabled = false;
    $("camera").disabled = !vision;
    if (!vision) {
      $("camera").checked = false;
      camera.close();
    }
    if ($("hint")) $("hint").textContent = "Talk now.";
  }

  say({ response_id, text, audio }) {
    this.turn = response_id;
    if (text) write((this.line ??= addLine("assistant")), text);
    if (audio) {
      this.speaker.play(audio);
      $("speech").textContent = `${this.speaker.seconds.toFixed(1)} s`;
    }
  }
}

$("start").onclick = () => (call ? call.close("") : (call = new BrowserCall()).open());
$("interrupt").onclick = () => call?.interrupt();
document.addEventListener("keydown", ({ key }) => {
  if (key === "Escape") call?.interrupt();
});
$("camera").onchange = async () => {
  try {
    if ($("camera").checked) await camera.open();
  } catch (error) {
    $("camera").checked = false;
    showNotice(`No camera: ${error.message}`);
  }
  if (!$("camera").checked) camera.close();
};
