//! Runs the examples as the programs they are, and talks to them over real sockets.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;

pub fn program(name: &str) -> PathBuf {
    let path =
        std::env::current_exe().unwrap().parent().unwrap().with_file_name("examples").join(name);
    assert!(path.exists(), "build the examples first: cargo build --examples --all-features");
    path
}

pub struct Example {
    pub url: String,
    pub process: Child,
    _output: BufReader<ChildStdout>,
    log: tempfile::NamedTempFile,
}

impl Example {
    pub fn start(name: &str, arguments: &[&str]) -> Self {
        Self::run(&program(name), arguments)
    }

    pub fn run(program: &Path, arguments: &[&str]) -> Self {
        let log = tempfile::NamedTempFile::new().unwrap();
        let mut process = Command::new(program)
            .args(arguments)
            .stdout(Stdio::piped())
            .stderr(log.reopen().unwrap())
            .spawn()
            .unwrap();
        let (mut output, mut greeting) =
            (BufReader::new(process.stdout.take().unwrap()), String::new());
        output.read_line(&mut greeting).unwrap();
        let example = Self {
            url: greeting.trim().replace("Listening on ", ""),
            process,
            _output: output,
            log,
        };
        assert!(example.url.starts_with("http"), "{program:?} did not start: {}", example.log());
        example
    }

    pub fn server(arguments: &[&str]) -> Self {
        Self::start("server", &[&["--listen", "127.0.0.1:0"], arguments].concat())
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.log.path()).unwrap()
    }

    pub async fn get(&self, path: &str) -> Response<String> {
        text(send(Request::get(format!("{}{path}", self.url)).body(String::new()).unwrap()).await)
            .await
    }

    /// The sum of the samples whose name and labels begin with `series`.
    pub async fn metric(&self, series: &str) -> f64 {
        let page = self.get("/metrics").await.into_body();
        let samples: Vec<f64> = page
            .lines()
            .filter(|line| line.starts_with(series))
            .map(|line| line.rsplit(' ').next().unwrap().parse().unwrap())
            .collect();
        assert!(!samples.is_empty(), "no {series} in {page}");
        samples.iter().sum()
    }
}

impl Drop for Example {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// Over a connection of its own, which closes when the response is dropped.
pub async fn send(request: Request<String>) -> Response<Incoming> {
    let mut client = Client::builder(TokioExecutor::new());
    client.pool_max_idle_per_host(0).http2_only(request.version() == http::Version::HTTP_2);
    client.build_http().request(request).await.unwrap()
}

pub async fn text(
    response: Response<impl BodyExt<Data = Bytes, Error: std::fmt::Debug>>,
) -> Response<String> {
    let (head, body) = response.into_parts();
    Response::from_parts(
        head,
        String::from_utf8(body.collect().await.unwrap().to_bytes().into()).unwrap(),
    )
}

/// Polls `is_done` for up to 30 s.
pub async fn eventually(what: &str, mut is_done: impl AsyncFnMut() -> bool) {
    for _ in 0..3000 {
        if is_done().await {
            return;
        }
        tokio::time::sleep(std::time::Duration::from_millis(10)).await;
    }
    panic!("gave up waiting for {what}");
}
