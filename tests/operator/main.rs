//! The operator's view of a fleet: instances and the `sluice` command, against real stores.

mod command;
mod fleet;
mod in_redis;

#[path = "../support"]
#[expect(dead_code, reason = "other tests use the rest")]
mod support {
    pub mod example;
    pub mod ports;
    pub mod postgres;
    pub mod proxy;
    pub mod redis;
}

use std::convert::Infallible;
use std::process::Command;
use std::time::Duration;

use http::{Request, Response};
use serde_json::Value;
use tower::{Layer, ServiceExt, service_fn};
use tower_sluice::{PolicyReader, RateLimitLayer, Store};

const HOUR: Duration = Duration::from_secs(3600);

const POLICY: &str = "
[[rule]]
name = 'monthly'
route = '/api'
key = 'bearer'
algorithm = 'fixed-window'
rate = '100/30d'
plan = 'header:plan'
plans = { pro = { rate = '5000/30d' }, staff = 'unlimited' }
on_store_error = 'allow'

[[rule]]
name = 'login'
route = '/login/{user}'
key = 'param:user'
algorithm = 'sliding-log'
rate = '1/min'
block_for = '10min'

[[rule]]
name = 'guard'
route = '/guarded'
key = 'bearer'
rate = '1000/s'
local = true
";

fn instance(policy: &str, store: Store) -> RateLimitLayer {
    RateLimitLayer::builder(PolicyReader::new().parse(policy).unwrap())
        .store(store)
        .build()
        .unwrap()
}

/// With a deadline that a busy test machine does not miss.
fn store(url: &str) -> Store {
    Store::from_url(url).unwrap().deadline(Duration::from_secs(10))
}

/// A token that begins with "staff" has the unlimited plan.
async fn status(layer: &RateLimitLayer, path: &str, token: &str) -> u16 {
    let service = service_fn(async |_| Ok::<_, Infallible>(Response::new(String::new())));
    let mut request = Request::get(path).header("authorization", format!("Bearer {token}"));
    if token.starts_with("staff") {
        request = request.header("plan", "staff");
    }
    layer.layer(service).oneshot(request.body(()).unwrap()).await.unwrap().status().as_u16()
}

#[derive(Debug)]
struct Run {
    code: i32,
    out: String,
    err: String,
}

/// Runs `sluice keys`, with the store's URL in the environment.
fn keys(policy: &str, url: &str, arguments: &[&str]) -> Run {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, policy).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_sluice"));
    command.args(["keys", "--policy"]).arg(file.path()).args(arguments).env("SLUICE_STORE", url);
    let output = command.output().unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Run { code: output.status.code().unwrap(), out, err }
}

impl Run {
    #[track_caller]
    fn succeeds(self) -> String {
        assert_eq!(self.code, 0, "{self:?}");
        self.out
    }

    #[track_caller]
    fn json(self) -> Value {
        serde_json::from_str(&self.succeeds()).unwrap()
    }

    #[track_caller]
    fn fails_with(self, text: &str) -> String {
        assert!(self.code == 1 && self.out.is_empty() && self.err.contains(text), "{self:?}");
        self.err
    }
}
