// The microphone, the camera and the speaker, in the forms that /backend uses.
const OUTPUT_RATE = 24000;
const LEAD_S = 0.2; // before a turn's first sample: MiniCPM-o's first piece lasts 0.84 s, and the next comes after 1 s
const LONGEST_SIDE = 640;

export function encodeSound(packets) {
  return btoa(packets.map((packet) => String.fromCharCode(...new Uint8Array(packet.buffer))).join(""));
}

function stopTracks(stream) {
  stream?.getTracks().forEach((track) => track.stop());
}

export class Microphone {
  context = new AudioContext();
  stream = null;
  closed = false;

  // Calls onPacket with every 100 ms of sound, and onLost if the device or its permission goes.
  async open(onPacket, onLost) {
    const audio = { channelCount: 1, echoCancellation: true, autoGainControl: false };
    this.stream = await navigator.mediaDevices.getUserMedia({ audio });
    if (this.closed) return stopTracks(this.stream);
    this.stream.getTracks()[0].addEventListener("ended", onLost);
    await this.context.audioWorklet.addModule(new URL("capture.js", import.meta.url));
    const node = new AudioWorkletNode(this.context, "capture", { numberOfOutputs: 0 });
    node.port.onmessage = ({ data }) => this.closed || onPacket(data);
    this.context.createMediaStreamSource(this.stream).connect(node);
  }

  close() {
    this.closed = true;
    stopTracks(this.stream);
    this.context.close();
  }
}

export class Camera {
  canvas = document.createElement("canvas");
  wishes = 0; // opening takes a while, and only the latest wish counts

  constructor(video, onLost) {
    this.video = video;
    this.onLost = onLost;
  }

  async open() {
    const wish = ++this.wishes;
    try {
      if (!navigator.mediaDevices) throw new Error("browsers allow one only on localhost or over HTTPS.");
      const stream = await navigator.mediaDevices.getUserMedia({ video: true });
      if (wish !== this.wishes) return stopTracks(stream);
      stream.getTracks()[0].addEventListener("ended", this.onLost);
      this.video.srcObject = stream;
      this.video.hidden = false;
    } catch (error) {
      if (wish === this.wishes) throw error;
    }
  }

  close() {
    this.wishes++;
    stopTracks(this.video.srcObject);
    this.video.srcObject = null;
    this.video.hidden = true;
  }

  // What it sees now as a list of base64 JPEGs: one, or none.
  pictures() {
    const { video, canvas } = this;
    if (!video.srcObject || !video.videoWidth) return [];
    const scale = Math.min(1, LONGEST_SIDE / Math.max(video.videoWidth, video.videoHeight));
    canvas.width = video.videoWidth * scale;
    canvas.height = video.videoHeight * scale;
    canvas.getContext("2d").drawImage(video, 0, 0, canvas.width, canvas.height);
    return [canvas.toDataURL("image/jpeg", 0.8).split(",")[1]];
  }
}

export class Speaker {
  context = new AudioContext({ sampleRate: OUTPUT_RATE });
  sources = new Set();
  end = 0;
  seconds = 0;

  get playing() {
    return this.sources.size > 0;
  }

  play(base64) {
    const samples = new Float32Array(Uint8Array.from(atob(base64), (byte) => byte.charCodeAt(0)).buffer);
    const buffer = new AudioBuffer({ length: samples.length, sampleRate: OUTPUT_RATE });
    buffer.copyToChannel(samples, 0);
    const source = new AudioBufferSourceNode(this.context, { buffer });
    source.connect(this.context.destination);
    source.onended = () => this.sources.delete(source);
    if (this.end <= this.context.currentTime) this.end = this.context.currentTime + LEAD_S;
    source.start(this.end);
    this.sources.add(source);
    this.end += buffer.duration;
    this.seconds += buffer.duration;
  }

  flush() {
    this.sources.forEach((source) => source.stop());
    this.sources.clear();
    this.end = 0;
  }

  close() {
    this.context.close();
  }
}
