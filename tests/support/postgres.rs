//! Real PostgreSQL and PgBouncer servers on free loopback ports. `POSTGRES_BIN` names the folder of PostgreSQL's
//! programs, if they are neither Debian's nor on the path. Both refuse to run as root, and then run as `nobody`.

use std::io::{BufRead, BufReader};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System};

use super::ports::{free_port, wait_for};

/// Stops the server when its input closes, and so even if the test process is killed.
const SUPERVISOR: &str =
    r#""$@" >>log 2>&1 & echo $!; read -r _; kill -CONT $!; kill -QUIT $!; kill -TERM $!; wait"#;
const NOBODY: u32 = 65_534;

/// The user `postgres` needs no password, and all others do.
const ACCESS: &str =
    "host all postgres 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 scram-sha-256\n";

/// A folder that belongs to the user who runs the servers.
struct Home {
    folder: tempfile::TempDir,
    is_root: bool,
}

impl Home {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let home = Self { is_root: folder.path().metadata().unwrap().uid() == 0, folder };
        home.hand_over(home.folder.path());
        home
    }

    fn hand_over(&self, path: &Path) {
        if self.is_root {
            chown(path, Some(NOBODY), Some(NOBODY)).unwrap();
        }
    }

    fn write(&self, name: &str, text: &str) {
        let path = self.folder.path().join(name);
        std::fs::write(&path, text).unwrap();
        std::fs::set_permissions(&path, PermissionsExt::from_mode(0o600)).unwrap();
        self.hand_over(&path);
    }

    fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.folder.path()).env("LC_ALL", "C");
        if self.is_root {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }

    /// Returns the supervisor, and the server's process number.
    fn supervise(&self, program: &Path, arguments: &[&str]) -> (Child, u32) {
        let is_there = Command::new(program).arg("--version").output().is_ok();
        assert!(is_there, "these tests need {program:?}: scripts/test installs it");
        let mut command = self.command("sh");
        command.args(["-c", SUPERVISOR, "sh"]).arg(program).args(arguments);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut supervisor = command.spawn().unwrap();
        let pid = BufReader::new(supervisor.stdout.take().unwrap()).lines().next();
        (supervisor, pid.unwrap().unwrap().parse().unwrap())
    }
}

fn program(name: &str) -> PathBuf {
    let debian = || {
        let versions = std::fs::read_dir("/usr/lib/postgresql").ok()?.flatten();
        versions.map(|it| it.path().join("bin")).filter(|bin| bin.join("initdb").exists()).max()
    };
    std::env::var_os("POSTGRES_BIN")
        .map(PathBuf::from)
        .or_else(debian)
        .unwrap_or_default()
        .join(name)
}

fn is_ready(port: u16) -> bool {
    let mut command = Command::new(program("pg_isready"));
    command.args(["-q", "-h", "127.0.0.1", "-U", "postgres", "-p", &port.to_string()]);
    command.status().unwrap().success()
}

fn signal(signal: &str, pids: &[u32]) {
    let pids: Vec<_> = pids.iter().map(u32::to_string).collect();
    // A process may have ended meanwhile.
    Command::new("sh")
        .args(["-c", &format!("kill -{signal} {}", pids.join(" "))])
        .output()
        .unwrap();
}

pub struct Postgres {
    pub port: u16,
    running: Option<(Child, u32)>,
    home: Home,
}

impl Postgres {
    /// It waits for no disk. That loses nothing unless the machine itself stops.
    pub fn start() -> Self {
        Self::with("fsync = off", &[])
    }

    /// `files` are put in its data folder, each with its name and text.
    pub fn with(config: &str, files: &[(&str, &str)]) -> Self {
        let (port, home) = (free_port(), Home::new());
        let mut initdb = home.command(program("initdb"));
        initdb.args(["-D", "data", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-sync"]);
        let made = initdb.output().expect("these tests need PostgreSQL: scripts/test installs it");
        assert!(made.status.success(), "{}", String::from_utf8_lossy(&made.stderr));
        let config = format!(
            "listen_addresses = '127.0.0.1'\nport = {port}\nunix_socket_directories = ''\n{config}\n"
        );
        for (name, text) in
            [("postgresql.auto.conf", &*config), ("pg_hba.conf", ACCESS)].iter().chain(files)
        {
            home.write(&format!("data/{name}"), text);
        }
        let mut server = Self { port, running: None, home };
        server.restart();
        server
    }

    pub fn restart(&mut self) {
        self.stop();
        self.running = Some(self.home.supervise(&program("postgres"), &["-D", "data"]));
        wait_for("PostgreSQL to listen", || is_ready(self.port));
    }

    fn stop(&mut self) {
        if let Some((mut supervisor, _)) = self.running.take() {
            supervisor.wait().unwrap();
        }
    }

    /// `kill -9` of all its processes.
    pub fn kill(&mut self) {
        self.signal("KILL");
        self.stop();
    }

    /// Goes to all its processes. `STOP` freezes it and `CONT` thaws it.
    pub fn signal(&self, name: &str) {
        let postmaster = self.running.as_ref().unwrap().1;
        // First, so that it starts no more.
        signal("STOP", &[postmaster]);
        let mut system = System::new().unwrap();
        system.refresh_processes_specifics(
            ProcessesToUpdate::All,
            true,
            ProcessRefreshKind::nothing(),
        );
        let processes = system.processes().values();
        let children = processes.filter(|it| it.parent() == Some(Pid::from_u32(postmaster)));
        signal(name, &children.map(|it| it.pid().as_u32()).chain([postmaster]).collect::<Vec<_>>());
    }

    pub fn url(&self) -> String {
        format!("postgres://postgres@127.0.0.1:{}/postgres", self.port)
    }

    /// Runs statements as the superuser, and returns what they print.
    pub fn sql(&self, statements: &str) -> String {
        let mut psql = Command::new(program("psql"));
        let output = psql.args(["-XqAt", "-c", statements, &self.url()]).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap().trim().to_owned()
    }

    /// While it is full, every write to the table fails with the error of a full disk.
    pub fn set_full(&self, is_full: bool) {
        self.sql(if is_full {
            "CREATE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql AS
                 'BEGIN RAISE disk_full USING MESSAGE = ''No space left on device''; END';
             CREATE TRIGGER fail BEFORE INSERT ON sluice_limits EXECUTE FUNCTION fail()"
        } else {
            "DROP FUNCTION fail CASCADE"
        });
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.home.folder.path().join("log")).unwrap()
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        if std::thread::panicking() && self.running.is_some() {
            self.signal("CONT");
        }
        self.stop();
    }
}

/// In transaction mode, with two connections to the server that it hands out in turn.
pub struct PgBouncer {
    pub port: u16,
    supervisor: Child,
    _home: Home,
}

impl PgBouncer {
    pub fn before(server: &Postgres) -> Self {
        let (port, home) = (free_port(), Home::new());
        let config = format!(
            "[databases]\npostgres = host=127.0.0.1 port={} user=postgres\n\
             [pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\n\
             pool_mode = transaction\ndefault_pool_size = 2\nserver_round_robin = 1\n",
            server.port
        );
        home.write("pgbouncer.ini", &config);
        let debian = Path::new("/usr/sbin/pgbouncer");
        let program = if debian.exists() { debian } else { Path::new("pgbouncer") };
        // It ends at once on SIGTERM or SIGQUIT, by its version.
        let (supervisor, _) = home.supervise(program, &["pgbouncer.ini"]);
        wait_for("PgBouncer to listen", || is_ready(port));
        Self { port, supervisor, _home: home }
    }

    pub fn url(&self) -> String {
        format!("postgres://postgres@127.0.0.1:{}/postgres", self.port)
    }
}

impl Drop for PgBouncer {
    fn drop(&mut self) {
        self.supervisor.wait().unwrap();
    }
}
