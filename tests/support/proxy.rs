//! A TCP proxy on loopback that adds latency and loses connections. It runs on threads of its own,
//! so it goes on while a test's runtime is paused.
#![expect(clippy::disallowed_methods, reason = "it delays bytes in real time")]

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::{sleep, spawn};
use std::time::{Duration, Instant};

pub struct Proxy {
    pub port: u16,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    one_way_micros: AtomicU64,
    connections: Mutex<Vec<Arc<Connection>>>,
    is_stopped: AtomicBool,
    is_down: AtomicBool,
    is_stalled: AtomicBool,
}

struct Connection {
    /// The client's end, and the server's.
    ends: [TcpStream; 2],
    /// For each end, whether what it sends is thrown away.
    is_muted: [AtomicBool; 2],
}

impl Proxy {
    pub fn to(server_port: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = Self { port: listener.local_addr().unwrap().port(), shared: Arc::default() };
        let shared = Arc::clone(&proxy.shared);
        spawn(move || {
            for client in
                listener.incoming().flatten().take_while(|_| !shared.is_stopped.load(SeqCst))
            {
                if shared.is_down.load(SeqCst) {
                    continue;
                }
                let Ok(server) = TcpStream::connect(("127.0.0.1", server_port)) else { continue };
                let connection =
                    Arc::new(Connection { ends: [client, server], is_muted: Default::default() });
                shared.connections.lock().unwrap().push(Arc::clone(&connection));
                (0..2).for_each(|from| forward(&shared, &connection, from));
            }
        });
        proxy
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    pub fn set_round_trip(&self, time: Duration) {
        self.shared.one_way_micros.store(time.as_micros() as u64 / 2, SeqCst);
    }

    /// How many connections it has had.
    pub fn connections(&self) -> usize {
        self.shared.connections.lock().unwrap().len()
    }

    /// Closes the connections that are open.
    pub fn cut(&self) {
        self.each(Connection::close);
    }

    /// While it is down, it has no connections and closes each new one at once.
    pub fn set_down(&self, is_down: bool) {
        self.shared.is_down.store(is_down, SeqCst);
        if is_down {
            self.cut();
        }
    }

    /// While it is stalled, it keeps all bytes back, and loses none.
    pub fn set_stalled(&self, is_stalled: bool) {
        self.shared.is_stalled.store(is_stalled, SeqCst);
    }

    /// On the connections that are open, the server's replies no longer arrive.
    pub fn lose_replies(&self) {
        self.each(|connection| connection.is_muted[1].store(true, SeqCst));
    }

    /// Forgets the open connections without telling either end, as a balancer does with idle ones.
    pub fn forget(&self) {
        self.each(|connection| connection.is_muted.iter().for_each(|end| end.store(true, SeqCst)));
    }

    fn each(&self, change: impl Fn(&Connection)) {
        self.shared.connections.lock().unwrap().iter().for_each(|connection| change(connection));
    }
}

impl Connection {
    fn close(&self) {
        self.ends.iter().for_each(|end| _ = end.shutdown(Shutdown::Both));
    }
}

/// One thread reads and another writes, so that the delays of bytes in flight overlap.
fn forward(shared: &Arc<Shared>, connection: &Arc<Connection>, from: usize) {
    _ = connection.ends[from].set_nodelay(true);
    let (sender, receiver) = mpsc::channel();
    let (reading, writing) = (Arc::clone(connection), Arc::clone(connection));
    let (shared, for_writing) = (Arc::clone(shared), Arc::clone(shared));
    spawn(move || {
        let mut buffer = vec![0; 65_536];
        while let Ok(length @ 1..) = (&reading.ends[from]).read(&mut buffer) {
            let due = Instant::now() + Duration::from_micros(shared.one_way_micros.load(SeqCst));
            if !reading.is_muted[from].load(SeqCst) {
                _ = sender.send((due, buffer[..length].to_vec()));
            }
        }
    });
    spawn(move || {
        for (due, bytes) in receiver {
            sleep(due.saturating_duration_since(Instant::now()));
            while for_writing.is_stalled.load(SeqCst) {
                sleep(Duration::from_millis(1));
            }
            _ = (&writing.ends[1 - from]).write_all(&bytes);
        }
        // Where replies are lost, so is the server's hanging up.
        if from == 0 || !writing.is_muted[from].load(SeqCst) {
            writing.close();
        }
    });
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.shared.is_stopped.store(true, SeqCst);
        self.set_stalled(false);
        _ = TcpStream::connect(("127.0.0.1", self.port));
        self.cut();
    }
}
