#!/usr/bin/env python3
"""Use the built page in headless Chromium. Needs playwright and sentence-transformers.

usage: in_chromium.py SCREENSHOT_FOLDER [FILTER...]

Each FILTER runs that part of the suite on WebGPU, and "" runs it all. With none, the sentences are
ranked on both backends, and the page's errors are checked.
"""

import functools
import shutil
import sys
import tempfile
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from huggingface_hub import hf_hub_download
from playwright.sync_api import sync_playwright

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
QUERY = "How do I keep my bread from going stale?"
SENTENCES = [
    "A loaf stays fresh for longer in a cloth bag.",
    "The train to Leeds leaves at nine.",
    "<img src=x onerror=\"document.title='ran'\"><b>bread</b> & butter",
    "Crème brûlée, 面包 and 🍞",
    "Bake it, and then " + "wait and " * 200 + "eat it.",
]
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
WEBGPU = ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader", "--disable-gpu-watchdog"]


class Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


def serve(folder):
    shutil.copytree(Path(__file__).parents[1] / "site", folder, dirs_exist_ok=True)
    for name in ("config.json", "tokenizer.json", "model.safetensors"):
        source = Path(hf_hub_download(MODEL, name))
        for copy in ("model", "cut"):
            (folder / copy).mkdir(exist_ok=True)
            is_cut = (copy, name) == ("cut", "model.safetensors")
            (folder / copy / name).write_bytes(source.read_bytes()[: 100_000 if is_cut else None])
    server = ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Quiet, directory=folder))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}/"


def submit(page, form, backend):
    page.select_option("#backend", backend)
    page.click(f"#{form} [type=submit]")
    page.wait_for_selector(f"#{form} [type=submit]:enabled", timeout=0)
    return page.inner_text(f"#{form} .status")


def photograph(page, path):
    for width in (1100, 360):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        page.screenshot(path=f"{path}-{width}.png", full_page=True)


def rank(page, backend, expected, on):
    page.fill("#query", QUERY)
    page.fill("#sentences", "\n\n".join(SENTENCES))
    status = submit(page, "rank", backend)
    rows = page.eval_on_selector_all(
        "#ranking li", "rows => rows.map(it => [it.lastChild.textContent, +it.dataset.similarity])"
    )
    assert [row[0] for row in rows] == sorted(SENTENCES, key=expected.get, reverse=True), status
    error = max(abs(similarity - expected[sentence]) for sentence, similarity in rows)
    print(f"{page.inner_text('#device')} Similarities are within {error:.1e}.", flush=True)
    assert error < 1e-5 and page.inner_text("#device").startswith(f"Running on {on}")
    assert page.locator("#ranking img").count() == 0 and page.title() != "ran"


def check(page, backend, text):
    page.fill("#filter", text)
    status = submit(page, "check", backend)
    print(page.inner_text("#summary"), flush=True)
    assert status == "No case failed.", status
    with page.expect_download() as download:
        page.click("#save")
    assert "<table" in Path(download.value.path()).read_text(encoding="utf-8")


def use(visit, screenshots):
    from sentence_transformers import SentenceTransformer

    vectors = SentenceTransformer(MODEL).encode([QUERY, *SENTENCES])
    expected = dict(zip(SENTENCES, vectors[1:] @ vectors[0], strict=True))
    page = visit(WEBGPU, "model")
    rank(page, "cpu", expected, "the CPU")
    rank(page, "wgpu", expected, "WebGPU")
    check(page, "wgpu", "/softmax/f32/")
    photograph(page, screenshots / "webgpu")
    page.fill("#filter", "nothing such")
    assert "No case has" in submit(page, "check", "wgpu")
    page.fill("#filter", "")
    page.click("#check [type=submit]")
    page.click("#check .stop")
    assert page.inner_text("#check .status") == "Stopped."

    page = visit([], "model")
    rank(page, "auto", expected, "the CPU")
    assert "WebGPU is not used" in page.inner_text("#device")
    check(page, "auto", "/softmax/f32/")
    assert "no WebGPU adapter" in submit(page, "rank", "wgpu")
    photograph(page, screenshots / "no-webgpu")
    assert "answered 404" in submit(visit([], "missing"), "rank", "cpu")
    assert "model.safetensors" in submit(visit([], "cut"), "rank", "cpu")


def main(screenshots, *filters):
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        site = serve(Path(folder))

        def visit(flags, model):
            path = shutil.which("chromium")
            page = playwright.chromium.launch(executable_path=path, args=QUIET + flags).new_page()
            page.on("console", lambda message: print(message.text[:2000], file=sys.stderr))
            page.goto(f"{site}?model={model}/")
            return page

        if filters:
            page = visit(WEBGPU, "model")
            for text in filters:
                check(page, "wgpu", text)
        else:
            use(visit, Path(screenshots))


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(*sys.argv[1:])
