// Connects the controls to a call, and looks for the server while there is none.
import { Call } from "./call.js";
import { Camera } from "./devices.js";
import { askServer, pause, setToken, takeTokenFromAddress } from "./server.js";
import { recall, remember } from "./storage.js";
import { $, showEngine, showNotice, showRunning, showState } from "./view.js";

const camera = new Camera($("preview"), () => dropCamera("The camera was unplugged or blocked. Tick Camera to try again."));
let call = null;
let looks = 0; // only the latest look for the server goes on

async function lookForServer() {
  const look = ++looks;
  while (!call) {
    const server = await askServer();
    if (look !== looks) return;
    showState(server.state, server.detail);
    if (server.state === "ready") {
      showEngine(server.engine);
      fitCamera(server.engine);
    }
    if (!["loading", "offline", "stalled"].includes(server.state)) return;
    await pause();
  }
}

function start() {
  looks++;
  showRunning(true);
  const prompt = $("prompt").value.trim();
  call = new Call({ prompt, camera, isMuted: () => $("mute").checked, onEngine: fitCamera, onEnd: ended });
  call.start();
}

function ended(state, detail) {
  call = null;
  dropCamera();
  showRunning(false);
  showState(state, detail);
  if (state === "offline") lookForServer();
}

function fitCamera({ vision }) {
  if (!vision && $("camera").checked) dropCamera("This engine has no vision, so the camera is off.");
}

function dropCamera(notice) {
  $("camera").checked = false;
  camera.close();
  showNotice("camera", notice);
}

async function switchCamera() {
  if (!$("camera").checked) return dropCamera();
  try {
    await camera.open();
    showNotice("camera");
  } catch (error) {
    const isBlocked = error.name === "NotAllowedError";
    dropCamera(isBlocked ? "The camera is blocked. Allow it in the address bar, and tick Camera." : `No camera: ${error.message}`);
  }
}

function readAddress() {
  takeTokenFromAddress();
  lookForServer();
}

$("start").addEventListener("click", () => (call ? call.end("stopped") : start()));
$("interrupt").addEventListener("click", () => call?.interrupt());
$("camera").addEventListener("change", switchCamera);
$("prompt").addEventListener("input", () => remember("localStorage", "prompt", $("prompt").value));
$("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  setToken($("token").value.trim());
  lookForServer();
});
document.addEventListener("keydown", ({ key, isComposing, repeat }) => {
  if (key === "Escape" && !isComposing && !repeat) call?.interrupt(); // an input method has its own use for Esc
});
window.addEventListener("hashchange", readAddress);

$("prompt").value = recall("localStorage", "prompt");
readAddress();
