// The two forms. Whatever comes from the visitor or the worker is shown with `textContent`.

const HUB = "https://huggingface.co/sentence-transformers/all-MiniLM-L6-v2/resolve/main/";
const MOST_SENTENCES = 1000;
const MOST_CHARACTERS = 10000;

const find = (id) => document.getElementById(id);
// `?model=FOLDER/` takes the model's files from this site.
const folder = new URLSearchParams(location.search).get("model");
const own = folder && URL.parse(folder, location.href);
const model = own?.origin === location.origin ? own.href : HUB;
let worker = null;

function element(tag, text) {
  return Object.assign(document.createElement(tag), { textContent: text });
}

function setBusy(form, isBusy) {
  for (const control of document.querySelectorAll("[type=submit], #backend")) control.disabled = isBusy;
  form.querySelector("progress").hidden = form.querySelector(".stop").hidden = !isBusy;
}

function finish(form, text, isError = false) {
  setBusy(form, false);
  const status = form.querySelector(".status");
  status.textContent = text;
  status.classList.toggle("error", isError);
}

// A worker that has failed may be in any state, and one that computes hears no message.
function abandon(form, text, isError) {
  worker?.terminate();
  worker = null;
  finish(form, text, isError);
}

const handlers = {
  progress(form, { text, done, total }) {
    form.querySelector(".status").textContent = text;
    const bar = form.querySelector("progress");
    if (total) bar.value = done / total;
    else bar.removeAttribute("value");
  },
  device(_, { description, fallback }) {
    find("device").textContent = `Running on ${description}.` + (fallback ? ` WebGPU is not used: ${fallback}.` : "");
  },
  error: (form, { text }) => abandon(form, text, true),
  ranking(form, { ranking }) {
    const rows = ranking.map(({ sentence, similarity }) => {
      const row = document.createElement("li");
      row.dataset.similarity = similarity;
      row.append(element("b", similarity.toFixed(3)), element("span", sentence));
      return row;
    });
    find("ranking").replaceChildren(...rows);
    finish(form, "Most similar first, by cosine similarity.");
  },
  report(form, { passed, text, html }) {
    find("summary").textContent = text;
    URL.revokeObjectURL(find("save").href);
    find("save").href = URL.createObjectURL(new Blob([html], { type: "text/html" }));
    find("report").hidden = false;
    finish(form, passed ? "No case failed." : "Some cases failed.", !passed);
  },
};

function start(form, request) {
  find("device").textContent = "";
  finish(form, "Starting");
  setBusy(form, true);
  worker ??= new Worker("worker.js", { type: "module" });
  worker.onmessage = ({ data }) => handlers[data.kind](form, data);
  worker.onerror = (event) => abandon(form, event.message ?? "The page's code did not load. Was it built?", true);
  worker.postMessage({ backend: find("backend").value, ...request });
}

find("rank").onsubmit = (event) => {
  event.preventDefault();
  find("ranking").replaceChildren();
  const query = find("query").value.trim();
  const sentences = find("sentences").value.split("\n").map((line) => line.trim()).filter(Boolean);
  if (!query || sentences.length === 0) {
    finish(event.target, "Give a sentence, and at least one to compare with it.", true);
  } else if (sentences.length > MOST_SENTENCES || [query, ...sentences].some((it) => it.length > MOST_CHARACTERS)) {
    finish(event.target, `Give at most ${MOST_SENTENCES} lines, of at most ${MOST_CHARACTERS} characters each.`, true);
  } else {
    start(event.target, { job: "rank", model, query, sentences });
  }
};

find("check").onsubmit = (event) => {
  event.preventDefault();
  find("report").hidden = true;
  start(event.target, { job: "check", filter: find("filter").value.trim() });
};

for (const form of document.forms) {
  form.querySelector(".stop").onclick = () => abandon(form, "Stopped.", false);
}
