//! Models by name, from a stand-in for the Hub that the test serves itself.

use std::fs;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};

use serde_json::json;
use tempfile::TempDir;

use crate::support::*;

const GENERATE: [&str; 5] = ["generate", "--prompt", "the", "--max-tokens", "5"];
const COMMIT: &str = "0123456789012345678901234567890123456789";

/// Serves the files of `folder` as every model, and gives the address.
fn serve(folder: PathBuf) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        listener
            .incoming()
            .try_for_each(|stream| answer(stream?, &folder))
    });
    address
}

fn answer(mut stream: TcpStream, folder: &Path) -> io::Result<()> {
    let lines = BufReader::new(&stream).lines().map_while(Result::ok);
    let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let words: Vec<_> = request[0].split(' ').collect();
    let name = words[1].rsplit('/').next().unwrap();
    let (status, body) = match fs::read(folder.join(name)) {
        Ok(body) => ("200 OK", body),
        Err(_) => ("404 Not Found", Vec::new()),
    };
    let headers = format!(
        "ETag: \"{name}\"\r\nX-Repo-Commit: {COMMIT}\r\nContent-Length: {}",
        body.len()
    );
    write!(
        stream,
        "HTTP/1.1 {status}\r\n{headers}\r\nConnection: close\r\n\r\n"
    )?;
    stream.write_all(if words[0] == "GET" { &body } else { &[] })
}

#[test]
fn a_download_is_resumed_and_then_needs_no_network() {
    let (model, cache) = (TinyModel::new(), TempDir::new().unwrap());
    let expected = model.command(&GENERATE).json();
    let address = serve(model.path().into());
    let by_name = |offline| {
        let mut command = on_model(Path::new("someone/tiny"), &GENERATE);
        command
            .env("HF_HUB_CACHE", cache.path())
            .env("HF_HUB_OFFLINE", offline);
        command
            .env("HF_ENDPOINT", &address)
            .env("NO_PROXY", "127.0.0.1");
        command
    };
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
