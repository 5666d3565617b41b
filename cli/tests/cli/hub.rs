//! Models by name, from a stand-in for the Hub that the test serves itself.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc;

use serde_json::json;
use tempfile::TempDir;

use crate::support::*;

const GENERATE: [&str; 5] = ["generate", "--prompt", "the", "--max-tokens", "5"];
const COMMIT: &str = "0123456789012345678901234567890123456789";

const WEIGHTS: &str = "model.safetensors";

/// A request's lines, in lower case but for the first, and the answer to it.
struct Exchange {
    request: Vec<String>,
    status: u16,
    headers: BTreeMap<&'static str, String>,
    body: Vec<u8>,
    /// Whether the connection stays open after the body.
    stalls: bool,
}

impl Exchange {
    fn is(&self, method: &str, file: &str) -> bool {
        self.request[0].starts_with(method) && self.request[0].contains(&format!("/{file} "))
    }

    fn header(&self, start: &str) -> Option<&str> {
        self.request.iter().find_map(|it| it.strip_prefix(start))
    }
}

/// Serves the files of `folder` as every model, and gives the address.
fn serve(folder: PathBuf) -> String {
    serve_with(folder, |_| {})
}

/// `change` may spoil each answer.
fn serve_with(folder: PathBuf, mut change: impl FnMut(&mut Exchange) + Send + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        let mut stalled = Vec::new();
        for mut stream in listener.incoming().flatten() {
            let mut exchange = answer(&stream, &folder);
            change(&mut exchange);
            let headers = exchange.headers.iter();
            let headers: String = headers
                .map(|(name, it)| format!("{name}: {it}\r\n"))
                .collect();
            let head = format!("HTTP/1.1 {} -\r\n{headers}\r\n", exchange.status);
            let is_get = exchange.request[0].starts_with("GET");
            let body = if is_get { &exchange.body[..] } else { &[] };
            // The client may hang up on a bad answer.
            let _ = stream.write_all(&[head.as_bytes(), body].concat());
            stalled.extend(exchange.stalls.then_some(stream));
        }
    });
    address
}

fn answer(stream: &TcpStream, folder: &Path) -> Exchange {
    let lines = BufReader::new(stream).lines().map_while(Result::ok);
    let mut request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    request[1..]
        .iter_mut()
        .for_each(|it| it.make_ascii_lowercase());
    let name = match request[0].split(' ').nth(1).unwrap() {
        path if path.starts_with("/api/") => "listing.json",
        path => path.rsplit('/').next().unwrap(),
    };
    let (status, body) = fs::read(folder.join(name)).map_or((404, Vec::new()), |body| (200, body));
    let headers = [
        ("ETag", format!("\"{name}\"")),
        ("X-Repo-Commit", COMMIT.into()),
        ("Content-Length", body.len().to_string()),
        ("Connection", "close".into()),
    ];
    Exchange {
        request,
        status,
        headers: headers.into(),
        body,
        stalls: false,
    }
}

/// `generate` on the model `name` of the server at `address`.
fn from_hub(name: &str, address: &str, cache: &TempDir, offline: &str) -> Command {
    let mut command = on_model(Path::new(name), &GENERATE);
    command
        .env("HF_HUB_CACHE", cache.path())
        .env("HF_HUB_OFFLINE", offline)
        .env("HF_ENDPOINT", address)
        .env("HF_HUB_DOWNLOAD_TIMEOUT", "60")
        .env("NO_PROXY", "127.0.0.1");
    command
}

#[test]
fn a_download_is_resumed_and_then_needs_no_network() {
    let (model, cache) = (TinyModel::new(), TempDir::new().unwrap());
    let expected = model.command(&GENERATE).json();
    let address = serve(model.path().into());
    let by_name = |offline| from_hub("someone/tiny", &address, &cache, offline);
    by_name("1").assert_refused("someone/tiny is not in the cache");

    // A sharded model whose shard the server does not have yet.
    fs::rename(model.file("model.safetensors"), model.file("held-back")).unwrap();
    model.set(
        "model.safetensors.index.json",
        "weight_map",
        json!({"lm_head.weight": "part.safetensors"}),
    );
    let output = by_name("0").output().unwrap();
    let log = String::from_utf8_lossy(&output.stderr);
    assert!(
        log.contains("downloading config.json") && log.contains("part.safetensors is missing"),
        "{log}"
    );
    by_name("1").assert_refused("part.safetensors of someone/tiny is not in the cache");

    fs::rename(model.file("held-back"), model.file("part.safetensors")).unwrap();
    assert_eq!(by_name("0").json(), expected);
    assert!(
        cache
            .path()
            .join("models--someone--tiny/snapshots")
            .join(COMMIT)
            .join("config.json")
            .exists()
    );
    // With the server's files gone, only the cache can answer.
    drop(model);
    assert_eq!(by_name("0").json(), expected);
}

#[test]
fn a_tag_picks_one_gguf_model_and_fetches_all_its_parts() {
    let (model, cache) = (TinyModel::new(), TempDir::new().unwrap());
    let address = serve(model.path().into());
    let tagged = |tag: &str, offline| {
        from_hub(
            &format!("someone/tiny-GGUF:{tag}"),
            &address,
            &cache,
            offline,
        )
    };
    let files = [
        "README.md",
        "tiny-BF16.gguf",
        "tiny.f16.gguf",
        "mmproj-F16.gguf",
        "Q4_0/tiny-Q4_0-00001-of-00002.gguf",
        "Q4_0/tiny-Q4_0-00002-of-00002.gguf",
        "tiny-Q8_0.gguf",
        "tiny-old-Q8_0.gguf",
        "../tiny-Q6_K.gguf",
    ];
    model.set("listing.json", "id", json!("someone/tiny-GGUF"));
    model.set(
        "listing.json",
        "siblings",
        files.map(|it| json!({"rfilename": it})).into(),
    );
    let written = |weights, name| {
        let mut quantize = model.command(&["quantize", "--weights", weights]);
        quantize.arg("--out").arg(model.file(name)).text();
        on_model(&model.file(name), &GENERATE).json()
    };
    let half = written("f16", "tiny.f16.gguf");
    let four_bits = written("q4_0", "tiny-Q4_0-00001-of-00002.gguf");
    assert_ne!(half, four_bits);

    assert_eq!(tagged("F16", "0").json(), half);
    assert_eq!(tagged("tiny.f16.gguf", "1").json(), half);
    tagged("Q5_K_M", "0")
        .assert_refused("no Q5_K_M file; it has tiny-BF16.gguf, tiny.f16.gguf, Q4_0/");
    tagged("Q8_0", "0").assert_refused("any of tiny-Q8_0.gguf, tiny-old-Q8_0.gguf");
    tagged("Q6_K", "0").assert_refused("not a plain file name");
    tagged("", "0").assert_refused("needs a type");

    let log = tagged("q4_0", "0").output().unwrap().stderr;
    assert!(String::from_utf8_lossy(&log).contains("00002-of-00002.gguf is missing"));
    tagged("q4_0", "1").assert_refused("someone/tiny-GGUF:q4_0 is not in the cache");
    fs::write(model.file("tiny-Q4_0-00002-of-00002.gguf"), "the rest").unwrap();
    assert_eq!(tagged("q4_0", "0").json(), four_bits);
    assert_eq!(tagged("Q4_0", "1").json(), four_bits);
}

#[test]
fn a_bad_answer_never_enters_the_cache() {
    let model = TinyModel::new();
    let (expected, sound) = (model.command(&GENERATE).json(), serve(model.path().into()));
    type Fault = fn(&mut Exchange);
    let faults: [(&str, Fault, &str); 7] = [
        ("GET", |it| it.status = 500, "answered 500"),
        ("GET", |it| it.status = 403, "HF_TOKEN"),
        (
            "GET",
            |it| {
                it.headers.remove("Content-Length");
                it.body.truncate(1000);
            },
            "ended after 1000 of",
        ),
        (
            "GET",
            |it| {
                it.headers.remove("Content-Length");
                it.body.insert(0, 0);
            },
            "more than the file's size",
        ),
        ("GET", |it| (it.stalls, it.body) = (true, vec![]), "timeout"),
        (
            "HEAD",
            |it| drop(it.headers.insert("ETag", "ab".repeat(32))),
            "SHA-256",
        ),
        (
            "HEAD",
            |it| drop(it.headers.insert("ETag", "../up".into())),
            "ETag",
        ),
    ];
    let check = |(method, fault, words): (&'static str, Fault, &str)| {
        let cache = TempDir::new().unwrap();
        let faulty = serve_with(model.path().into(), move |exchange| {
            if exchange.is(method, WEIGHTS) {
                fault(exchange);
            }
        });
        let mut command = from_hub("someone/tiny", &faulty, &cache, "0");
        if words == "timeout" {
            command.env("HF_HUB_DOWNLOAD_TIMEOUT", "1");
        }
        let log = String::from_utf8(command.output().unwrap().stderr).unwrap();
        assert!(log.contains(words), "expected {words:?} in: {log}");
        from_hub("someone/tiny", &sound, &cache, "1").assert_refused("is not in the cache");
        assert_eq!(
            from_hub("someone/tiny", &sound, &cache, "0").json(),
            expected
        );
    };
    // Most of the time goes to waiting between attempts.
    std::thread::scope(|scope| {
        for fault in faults {
            scope.spawn(move || check(fault));
        }
    });
}

#[test]
fn a_file_that_keeps_breaking_off_is_put_together_and_its_hash_checked() {
    let (model, cache) = (TinyModel::new(), TempDir::new().unwrap());
    // The SHA-256 of a million times `a`, from FIPS 180.
    const HASH: &str = "cdc76e5c9914fb9281a1c7e284d73e67f1809a48a497200e046d39ccc7112cd0";
    const FILE: &str = "chat_template.jinja";
    fs::write(model.file(FILE), "a".repeat(1_000_000)).unwrap();
    let (sender, starts) = mpsc::channel();
    let address = serve_with(model.path().into(), move |it| {
        if it.is("HEAD", FILE) {
            it.headers.insert("X-Linked-ETag", format!("\"{HASH}\""));
        } else if it.is("GET", FILE) {
            let start = it.header("range: bytes=");
            let start = start.map_or(0, |it| it.trim_end_matches('-').parse().unwrap());
            sender.send(start).unwrap();
            it.status = 206;
            it.headers
                .insert("Content-Range", format!("bytes {start}-999999/1000000"));
            it.headers
                .insert("Content-Length", (1_000_000 - start).to_string());
            it.body.truncate(200_000);
        }
    });
    from_hub("someone/tiny", &address, &cache, "0").json();
    assert_eq!(
        Vec::from_iter(starts.try_iter()),
        [0, 200_000, 400_000, 600_000, 800_000]
    );
    let snapshot = cache
        .path()
        .join("models--someone--tiny/snapshots")
        .join(COMMIT);
    assert_eq!(snapshot.join(FILE).metadata().unwrap().len(), 1_000_000);
}

#[test]
fn the_token_goes_to_the_hub_and_not_to_its_storage() {
    let (model, cache) = (TinyModel::new(), TempDir::new().unwrap());
    let (sender, seen) = mpsc::channel();
    let storage = serve_with(model.path().into(), move |it| {
        sender.send(it.header("authorization: ").is_some()).unwrap();
    });
    let storage = storage.replace("127.0.0.1", "localhost");
    let hub = serve_with(model.path().into(), move |it| {
        if it.header("authorization: ") != Some("bearer secret") {
            it.status = 401;
        } else if it.is("", WEIGHTS) {
            it.status = 302;
            it.headers
                .insert("X-Linked-Size", it.body.len().to_string());
            it.headers
                .insert("Location", format!("{storage}/{WEIGHTS}"));
            it.headers.insert("Content-Length", "0".into());
            it.body.clear();
        }
    });
    let mut command = from_hub("someone/tiny", &hub, &cache, "0");
    command.assert_refused("set HF_TOKEN");
    command
        .env("NO_PROXY", "127.0.0.1,localhost")
        .env("HF_TOKEN", "secret\n");
    assert_eq!(command.json(), model.command(&GENERATE).json());
    assert_eq!(Vec::from_iter(seen.try_iter()), [false]);
}

#[test]
fn a_second_process_waits_for_the_file_that_the_first_is_fetching() {
    let (model, cache) = (TinyModel::new(), TempDir::new().unwrap());
    let (sender, requests) = mpsc::channel();
    let address = serve_with(model.path().into(), move |it| {
        if it.is("", WEIGHTS) {
            sender.send(it.is("GET", WEIGHTS)).unwrap();
        }
    });
    // The test plays the first process.
    let locks = cache.path().join(".locks/models--someone--tiny");
    fs::create_dir_all(&locks).unwrap();
    let lock = fs::File::create(locks.join(format!("{WEIGHTS}.lock"))).unwrap();
    lock.lock().unwrap();
    let mut second = from_hub("someone/tiny", &address, &cache, "0");
    let mut second = second
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    assert_eq!(requests.recv(), Ok(false));
    std::thread::sleep(std::time::Duration::from_millis(300));
    let blob = cache
        .path()
        .join("models--someone--tiny/blobs")
        .join(WEIGHTS);
    fs::copy(model.file(WEIGHTS), blob).unwrap();
    drop(lock);
    assert!(second.wait().unwrap().success());
    assert_eq!(requests.try_iter().count(), 0);
}

/// Serves `model`, and tells the first line of each request.
fn serve_and_tell(model: &TinyModel) -> (String, mpsc::Receiver<String>) {
    let (sender, requests) = mpsc::channel();
    let tell = move |it: &mut Exchange| sender.send(it.request[0].clone()).unwrap();
    (serve_with(model.path().into(), tell), requests)
}

#[test]
fn a_cache_that_another_client_filled_in_part_is_completed_once() {
    let (model, cache) = (TinyModel::new(), TempDir::new().unwrap());
    let repository = cache.path().join("models--someone--tiny");
    let snapshot = repository.join("snapshots").join(COMMIT);
    fs::create_dir_all(&snapshot)
        .and_then(|()| fs::create_dir(repository.join("refs")))
        .unwrap();
    fs::write(repository.join("refs/main"), COMMIT).unwrap();
    for file in ["config.json", "tokenizer.json", WEIGHTS] {
        fs::copy(model.file(file), snapshot.join(file)).unwrap();
    }
    let (address, requests) = serve_and_tell(&model);
    let by_name = |offline| from_hub("someone/tiny", &address, &cache, offline);
    let log = by_name("1").output().unwrap().stderr;
    assert!(String::from_utf8_lossy(&log).contains("if someone/tiny has a tokenizer_config.json"));
    assert_eq!(
        by_name("0").arg("--chat").json(),
        model.command(&GENERATE).arg("--chat").json()
    );
    assert!(requests.try_iter().all(|it| it.contains(COMMIT)));
    by_name("0").json();
    assert_eq!(requests.try_iter().count(), 0);
}

#[test]
fn names_and_variables_mean_what_they_do_to_huggingface_hub() {
    let (model, home) = (TinyModel::new(), TempDir::new().unwrap());
    let (address, requests) = serve_and_tell(&model);
    let by_name = |name: &str| {
        let mut command = from_hub(name, &address, &home, "");
        command
            .env_remove("HF_HUB_CACHE")
            .envs(["HOME", "USERPROFILE"].map(|name| (name, home.path())))
            .env("HF_HOME", "~/hf");
        command
    };
    by_name("tiny@refs/pr/1").json();
    assert!(
        requests
            .recv()
            .unwrap()
            .starts_with("HEAD /tiny/resolve/refs%2Fpr%2F1/config.json")
    );
    assert!(
        home.path()
            .join("hf/hub/models--tiny/refs/refs/pr/1")
            .exists()
    );
    for name in ["tiny@refs/pr/1", &format!("tiny@{COMMIT}")] {
        by_name(name).env("TRANSFORMERS_OFFLINE", "1").json();
    }
    by_name("tiny")
        .env("TRANSFORMERS_OFFLINE", "1")
        .assert_refused("TRANSFORMERS_OFFLINE is set");
    by_name("tiny@../up").assert_refused("does not exist");
}

#[test]
fn a_config_that_cannot_run_is_refused_before_anything_else_is_fetched() {
    let (model, cache) = (TinyModel::new(), TempDir::new().unwrap());
    model.set("config.json", "model_type", json!("mamba"));
    let (address, requests) = serve_and_tell(&model);
    let output = from_hub("someone/tiny", &address, &cache, "0")
        .output()
        .unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("model_type is \"mamba\""));
    assert!(requests.try_iter().all(|it| it.contains("/config.json")));
}

#[test]
fn a_model_with_only_pytorchs_file_loads_from_a_folder_and_by_name() {
    let (model, cache) = (TinyModel::new(), TempDir::new().unwrap());
    let data = Path::new(env!("CARGO_MANIFEST_DIR")).join("../nn/tests/nn/data");
    model.become_family(&data.join("families/gpt2"));
    let expected = model.command(&GENERATE).json();
    fs::remove_file(model.file(WEIGHTS)).unwrap();
    fs::copy(data.join("gpt2.bin"), model.file("pytorch_model.bin")).unwrap();
    assert_eq!(model.command(&GENERATE).json(), expected);
    let address = serve(model.path().into());
    let mut by_name = from_hub("someone/tiny", &address, &cache, "0");
    assert_eq!(by_name.json(), expected);
}
