// One duplex conversation over /backend, from Start to its end.
import { Microphone, Speaker, encodeSound } from "./devices.js";
import { askServer, openSocket, pause } from "./server.js";
import * as view from "./view.js";

const PACKET_MS = 100;
const PICTURE_MS = 1000;
const QUIET_MS = 3000; // with no event, after which the server is asked whether it is alive
const SLOW_MS = 5000;
const STUCK_MS = 15000;
const SILENT_MS = 8000;
const MOST_UNSENT_BYTES = 2 ** 20;
const MICROPHONE_FAULTS = { NotAllowedError: "blocked", SecurityError: "blocked" };

export class Call {
  // Browsers let sound start only from a key press or a click, so both are made now.
  microphone = new Microphone();
  speaker = new Speaker();
  open = true;
  socket = null;
  frameMs = 0; // known once the session exists
  packets = [];
  sentMs = 0;
  heardSound = false;
  lastEvent = 0;
  stalled = false;
  thinking = false;
  line = null; // the assistant's latest turn
  turn = null; // its response_id
  dropped = null; // a turn that the user cut off, whose last pieces may still be on their way

  // `camera` gives the pictures. `onEngine` gets the server's engine, and `onEnd` the state that the call ends in.
  constructor({ prompt, camera, isMuted, onEngine, onEnd }) {
    Object.assign(this, { prompt, camera, isMuted, onEngine, onEnd });
  }

  async start() {
    view.showState("connecting");
    if (!(await this.askServer()) || !(await this.openMicrophone())) return;
    await this.connect(false);
  }

  // The server's answer, unless that or the user has ended the call.
  async askServer() {
    const server = await askServer();
    if (!["ready", "loading", "stalled"].includes(server.state)) this.end(server.state, server.detail);
    return this.open ? server : null;
  }

  async openMicrophone() {
    if (!navigator.mediaDevices) return this.end("insecure");
    view.showState("asking");
    try {
      await this.microphone.open((packet) => this.hear(packet), () => this.end("microphoneLost"));
    } catch (error) {
      const known = MICROPHONE_FAULTS[error.name];
      return known ? this.end(known) : this.end("noMicrophone", error.message);
    }
    return this.open;
  }

  async connect(needsSeat) {
    if (!needsSeat) view.showState("connecting");
    while (true) {
      const server = await this.askServer();
      if (!server) return;
      if (server.state === "ready" && (server.free_seats || !needsSeat)) break;
      view.showState({ ready: "waiting", loading: "early", stalled: "stalled" }[server.state]);
      await pause();
    }
    view.showState("connecting");
    // The page drops unplayed speech itself, so it takes speech as fast as that is made.
    const payload = { mode: "full_duplex", transcribe: true, pace: false, system_prompt: this.prompt || undefined };
    let opened = false;
    this.lastEvent = performance.now();
    this.socket = Object.assign(openSocket(), {
      onopen: () => {
        opened = true;
        this.send({ type: "session.init", payload });
      },
      onmessage: ({ data }) => this.receive(JSON.parse(data)),
      onclose: async () => {
        if (await this.askServer()) this.end(opened ? "lost" : "noSocket");
      },
    });
    this.watch(this.socket);
  }

  // A frozen server or a dead link leaves the socket open.
  async watch(socket) {
    const quietMs = () => performance.now() - this.lastEvent;
    while (this.socket === socket) {
      const isDown = quietMs() > QUIET_MS && (await askServer()).state !== "ready";
      if (this.socket === socket && quietMs() > (isDown ? QUIET_MS : STUCK_MS)) {
        this.stalled = true;
        view.showState("stalled");
      }
      await pause();
    }
  }

  hangUp() {
    if (this.socket) Object.assign(this.socket, { onopen: null, onmessage: null, onclose: null }).close();
    this.socket = null;
  }

  end(state, detail) {
    if (!this.open) return;
    this.open = false;
    this.hangUp();
    this.microphone.close();
    this.speaker.close();
    this.onEnd(state, detail);
  }

  send(message) {
    if (this.socket?.readyState === WebSocket.OPEN) this.socket.send(JSON.stringify(message));
  }

  hear(packet) {
    if (this.isMuted()) packet.fill(0);
    const peak = Math.max(...packet.map(Math.abs));
    view.showLevel(Math.sqrt(peak));
    if (!this.frameMs) return;
    this.heardSound ||= peak > 0;
    const isSilent = !this.heardSound && !this.isMuted() && this.sentMs > SILENT_MS;
    view.showNotice("silence", isSilent ? "The microphone gives only silence. Check that the right one is chosen, and not muted." : "");
    this.showActivity();
    if (this.packets.push(packet) * PACKET_MS < this.frameMs) return;
    const audio = encodeSound(this.packets.splice(0));
    if (this.socket.bufferedAmount > MOST_UNSENT_BYTES) return; // it would be stale by the time that it arrived
    const pictures = this.sentMs % PICTURE_MS < this.frameMs ? this.camera.pictures() : [];
    this.send({ type: "input.append", input: { audio, video_frames: pictures } });
    this.sentMs += this.frameMs;
  }

  showActivity() {
    if (this.stalled) view.showState("stalled");
    else if (this.isMuted()) view.showState("muted");
    else if (this.speaker.playing) view.showState("speaking");
    else view.showState(this.thinking ? "thinking" : "listening");
  }

  interrupt() {
    if (!this.frameMs) return;
    this.dropped = this.turn;
    this.cut(this.speaker.playing || this.thinking);
    this.send({ type: "input.append", input: { audio: "", force_listen: true } });
  }

  cut(wasAnswering) {
    if (wasAnswering && this.line) view.markInterrupted(this.line);
    this.speaker.flush();
    this.thinking = false;
  }

  receive(event) {
    this.lastEvent = performance.now();
    this.stalled = false;
    if (event.type === "session.closed") return this.closed(event);
    if (event.type === "session.created") this.begin(event.engine);
    else if (event.type === "input.transcript") this.showQuestion(event.text);
    else if (event.interrupted) this.cut(event.response_id === this.turn);
    else if (event.kind === "listen") this.thinking = false;
    else if (event.kind && event.response_id !== this.dropped) this.say(event);
    for (const text of event.notices ?? []) view.addLine("note", text);
    this.showMetrics(event.metrics ?? {});
    this.showActivity();
  }

  closed({ reason, diagnostic }) {
    if (reason !== "backend_busy" || this.frameMs) {
      return this.end("ended", `${diagnostic?.message ?? reason.replaceAll("_", " ")}.`);
    }
    this.hangUp();
    view.showState("waiting");
    pause().then(() => this.connect(true));
  }

  begin(engine) {
    this.frameMs = engine.frame_ms;
    view.showNewConversation(engine);
    this.onEngine(engine);
  }

  showQuestion(text) {
    view.addLine("user", text);
    this.line = null;
    this.thinking = true;
  }

  showMetrics(metrics) {
    view.showMetrics(metrics);
    if (!metrics.wall_clock_ms) return;
    const isSlow = metrics.wall_clock_ms > SLOW_MS;
    view.showNotice("slow", isSlow ? "The server is too slow to keep up with the microphone, so answers come late." : "");
  }

  say({ response_id, text, audio }) {
    if (response_id !== this.turn) this.line = null;
    this.turn = response_id;
    this.thinking = true; // shown whenever its turn is open and nothing plays
    if (text && this.line) view.addWords(this.line, text);
    else if (text) this.line = view.addLine("assistant", text);
    if (audio) {
      this.speaker.play(audio);
      view.$("speech").textContent = `${this.speaker.seconds.toFixed(1)} s`;
    }
  }
}
