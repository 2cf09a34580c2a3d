// An audio worklet that posts the microphone as 100 ms packets at 16 kHz.
// It resamples by averaging, since not every browser can record at a rate of our choice.
const RATE = 16000;

registerProcessor("capture", class extends AudioWorkletProcessor {
  packet = new Float32Array(RATE / 10);
  filled = 0;
  sum = 0;
  covered = 0; // how much of the next output sample the input has covered, from 0 to 1

  process([[samples = []]]) {
    for (const sample of samples) {
      let share = RATE / sampleRate;
      while (this.covered + share >= 1) {
        share -= 1 - this.covered;
        this.add(this.sum + sample * (1 - this.covered));
        this.sum = this.covered = 0;
      }
      this.sum += sample * share;
      this.covered += share;
    }
    return true;
  }

  add(sample) {
    this.packet[this.filled++] = sample;
    if (this.filled === this.packet.length) {
      this.port.postMessage(this.packet);
      this.filled = 0;
    }
  }
});
