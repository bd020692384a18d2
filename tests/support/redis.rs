//! Real Redis servers on free loopback ports. `REDIS_SERVER` names the program, such as `valkey-server`.

use std::io::{BufRead, BufReader};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};

use super::ports::{free_port, wait_for};

/// Stops the server when its input closes, and so even if the test process is killed.
const SUPERVISOR: &str = r#""$@" >/dev/null & echo $!; read -r _; kill -9 $! 2>/dev/null; wait"#;

pub struct Server {
    pub port: u16,
    folder: tempfile::TempDir,
    running: Option<(Child, String)>,
    is_sentinel: bool,
}

impl Server {
    pub fn start() -> Self {
        Self::with("")
    }

    /// `{port}` in `config` stands for its port.
    pub fn with(config: &str) -> Self {
        let (port, folder) = (free_port(), tempfile::tempdir().unwrap());
        let is_sentinel = config.contains("sentinel ");
        let storage = if is_sentinel { "" } else { "save \"\"\nrepl-diskless-sync-delay 0\n" };
        let text = format!(
            "bind 127.0.0.1\nport {port}\ndir {}\n{storage}{}\n",
            folder.path().display(),
            config.replace("{port}", &port.to_string())
        );
        std::fs::write(folder.path().join("redis.conf"), text).unwrap();
        let mut server = Self { port, folder, running: None, is_sentinel };
        server.restart();
        server
    }

    /// Starts it again, empty, on the same port.
    pub fn restart(&mut self) {
        self.kill();
        let program = std::env::var("REDIS_SERVER").unwrap_or_else(|_| "redis-server".to_owned());
        assert!(
            Command::new(&program).arg("--version").output().is_ok(),
            "these tests need {program}: scripts/test installs it"
        );
        let mut command = Command::new("sh");
        command
            .args(["-c", SUPERVISOR, "sh", &program])
            .arg(self.folder.path().join("redis.conf"))
            .args(self.is_sentinel.then_some("--sentinel"));
        let mut supervisor = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let pid =
            BufReader::new(supervisor.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        self.running = Some((supervisor, pid));
        wait_for("Redis to listen", || TcpStream::connect(("127.0.0.1", self.port)).is_ok());
    }

    pub fn kill(&mut self) {
        if let Some((mut supervisor, _)) = self.running.take() {
            supervisor.wait().unwrap();
        }
    }

    /// `STOP` freezes it and `CONT` thaws it.
    pub fn signal(&self, signal: &str) {
        let (_, pid) = self.running.as_ref().unwrap();
        assert!(
            Command::new("sh")
                .args(["-c", &format!("kill -{signal} {pid}")])
                .status()
                .unwrap()
                .success()
        );
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    pub fn connect(&self) -> redis::Connection {
        redis::Client::open(self.url()).unwrap().get_connection().unwrap()
    }

    /// How often it has run a command, such as `evalsha`.
    pub fn calls_of(&self, command: &str) -> u64 {
        let stats: String = self.run("INFO commandstats");
        let calls = stats.split_once(&format!("cmdstat_{command}:calls="));
        calls.map_or(0, |(_, rest)| rest.split(',').next().unwrap().parse().unwrap())
    }

    /// The names of the rules' keys, without the heartbeat's and the list of blocks.
    pub fn keys(&self) -> Vec<String> {
        let mut names: Vec<String> = self.run("KEYS *");
        names.retain(|name| !name.ends_with("instances") && !name.contains("{blocks}"));
        names
    }

    /// Runs a command whose words are separated by spaces.
    pub fn run<T: redis::FromRedisValue>(&self, command: &str) -> T {
        let words: Vec<_> = command.split(' ').collect();
        redis::cmd(words[0])
            .arg(&words[1..])
            .query(&mut self.connect())
            .unwrap_or_else(|error| panic!("{command}: {error}"))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.kill();
    }
}
