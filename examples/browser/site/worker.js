// Runs one job at a time, off the page's thread. Each message to the page has a `kind`.

import init, { Compute, Encoder, choose_cases } from "./pkg/browser.js";
import { canSuspend } from "./suspend.js";

let loaded = null;

const say = (kind, fields) => postMessage({ kind, ...fields });
const progress = (text, done, total) => say("progress", { text, done, total });

async function download(url) {
  const name = url.pathname.split("/").pop();
  try {
    const response = await fetch(url);
    if (!response.ok) throw new Error(`the server answered ${response.status}`);
    const total = Number(response.headers.get("content-length")) || undefined;
    let done = 0;
    const counter = new TransformStream({
      transform(chunk, stream) {
        done += chunk.length;
        progress(`Downloading ${name}: ${(done / 1e6).toFixed(0)} MB`, done, total);
        stream.enqueue(chunk);
      },
    });
    return new Uint8Array(await new Response(response.body.pipeThrough(counter)).arrayBuffer());
  } catch (error) {
    throw new Error(`Could not download ${url}: ${error.message}`);
  }
}

async function encoderOn(compute, model) {
  if (loaded?.description !== compute.description) {
    const files = [];
    for (const name of ["config.json", "tokenizer.json", "model.safetensors"]) {
      files.push(await download(new URL(name, model)));
    }
    progress("Loading the model");
    loaded?.encoder.free();
    loaded = null;
    const encoder = new Encoder(compute, new TextDecoder().decode(files[0]), files[1], files[2]);
    loaded = { encoder, description: compute.description };
  }
  return loaded.encoder;
}

const jobs = {
  async rank(compute, { model, query, sentences }) {
    const encoder = await encoderOn(compute, model);
    const wanted = await encoder.embed(query);
    const ranking = [];
    for (const sentence of sentences) {
      progress(`Comparing ${ranking.length + 1} of ${sentences.length}`, ranking.length, sentences.length);
      const vector = await encoder.embed(sentence);
      ranking.push({ sentence, similarity: vector.reduce((sum, x, i) => sum + x * wanted[i], 0) });
    }
    say("ranking", { ranking: ranking.sort((a, b) => b.similarity - a.similarity) });
  },

  async check(compute, { filter }, wasm) {
    if (!canSuspend && !compute.fallback) {
      throw new Error("Checking a GPU needs JavaScript Promise Integration, which this browser lacks. Chrome has it from version 137.");
    }
    const total = choose_cases(compute, filter, {
      starting: (name, done, total) => progress(`${done + 1} of ${total}: ${name}`, done, total),
      finished: (passed, text, html) => say("report", { passed, text, html }),
    });
    if (total === 0) throw new Error(`No case has "${filter}" in its name.`);
    await (canSuspend ? WebAssembly.promising(wasm.run_suite) : wasm.run_suite)(total);
  },
};

onmessage = async ({ data }) => {
  try {
    progress("Opening the device");
    const wasm = await init();
    const compute = await Compute.open(data.backend);
    say("device", { description: compute.description, fallback: data.backend === "auto" && compute.fallback });
    await jobs[data.job](compute, data, wasm);
  } catch (error) {
    say("error", { text: error.message });
  }
};
