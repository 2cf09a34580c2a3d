// All that the page can be doing: the badge's words, its colour, and what the user can do next.
// The three states of a conversation share their advice, so that a screen reader does not talk over it.
const TALK = "Just talk. To cut an answer short, talk over it or press Esc.";

export const STATES = {
  ready: ["ready", "idle", "Press Start and allow the microphone. Headphones keep it from hearing itself."],
  stopped: ["stopped", "idle", "The microphone is off. Start begins a new conversation."],
  connecting: ["connecting", "wait", "Starting the conversation."],
  asking: ["microphone", "wait", "Allow the microphone when the browser asks."],
  loading: ["loading", "wait", "The server is loading its models; its terminal shows how far it is. You can press Start now."],
  early: ["loading", "wait", "The server is loading its models. The conversation starts by itself when it is ready."],
  waiting: ["waiting for a seat", "wait", "Every seat on the server is taken. The conversation starts by itself when one is free."],
  listening: ["listening", "hear", TALK],
  thinking: ["thinking", "speak", TALK],
  speaking: ["speaking", "speak", TALK],
  muted: ["muted", "wait", "It cannot hear you. Untick Mute to talk."],
  stalled: ["no answer", "bad", "The server has stopped answering. This page carries on when it does; if not, restart the server."],
  offline: ["no server", "bad", "The server cannot be reached. Start it with omni-pipeline serve, and this page will notice."],
  token: ["token needed", "wait", "This server needs its token: the value of OMNI_SERVER_TOKEN or --token."],
  wrongToken: ["wrong token", "bad", "The server refused that token. Enter the value of its OMNI_SERVER_TOKEN or --token."],
  refused: ["refused", "bad", "The server refused this page:"],
  noSocket: ["refused", "bad", "The server is up, but its WebSocket cannot be opened. A proxy must pass on the Upgrade header."],
  lost: ["disconnected", "bad", "The connection was lost. Start begins a new conversation."],
  ended: ["ended", "bad", "Start begins a new conversation. The server ended this one:"],
  insecure: ["no microphone", "bad", "Browsers allow a microphone only on localhost or over HTTPS. Use an SSH tunnel or an HTTPS proxy."],
  blocked: ["no microphone", "bad", "The microphone is blocked. Allow it in the address bar, and press Start."],
  noMicrophone: ["no microphone", "bad", "Plug in a microphone, or close the program that holds it, and press Start. The browser says:"],
  microphoneLost: ["microphone lost", "bad", "The microphone was unplugged or blocked. Plug it in or allow it, and press Start."],
};
