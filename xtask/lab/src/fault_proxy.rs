//! A TCP proxy on loopback that can add latency, disconnect clients or discard traffic, and that counts bytes.

use std::{
    io::{Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU16, AtomicU64, Ordering::Relaxed},
        mpsc,
    },
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;

#[derive(Default)]
struct State {
    target_port: AtomicU16,
    round_trip_micros: AtomicU64,
    is_disconnected: AtomicBool,
    is_blackhole: AtomicBool,
    is_closed: AtomicBool,
    received_bytes: AtomicU64,
    sockets: Mutex<Vec<TcpStream>>,
}

pub struct FaultProxy {
    pub port: u16,
    state: Arc<State>,
}

impl FaultProxy {
    pub fn start(target_port: u16) -> Result<Self> {
        Self::start_on(("127.0.0.1", crate::find_free_port()), target_port)
    }

    pub fn start_on(address: (&str, u16), target_port: u16) -> Result<Self> {
        let listener = TcpListener::bind(address)?;
        let state = Arc::new(State::default());
        state.target_port.store(target_port, Relaxed);
        let shared = state.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten().take_while(|_| !shared.is_closed.load(Relaxed)) {
                if !shared.is_disconnected.load(Relaxed) {
                    forward_connection(client, shared.target_port.load(Relaxed), &shared).ok();
                }
            }
        });
        Ok(Self { port: address.1, state })
    }

    /// Forwards new connections to `target_port`, and leaves open ones as they are.
    pub fn set_target(&self, target_port: u16) {
        self.state.target_port.store(target_port, Relaxed);
    }

    /// Adds `round_trip` to every round trip, including a new connection's handshake.
    pub fn set_round_trip(&self, round_trip: Duration) {
        self.state.round_trip_micros.store(round_trip.as_micros() as u64, Relaxed);
    }

    /// Closes every open connection. While `cut` is true, new connections are closed too.
    pub fn set_disconnected(&self, set_disconnected: bool) {
        self.state.is_disconnected.store(set_disconnected, Relaxed);
        for socket in self.state.sockets.lock().expect("the mutex is poisoned").drain(..) {
            socket.shutdown(Shutdown::Both).ok();
        }
    }

    /// While set, discards all bytes and leaves the connections open, as a firewall does.
    pub fn set_blackhole(&self, is_blackhole: bool) {
        self.state.is_blackhole.store(is_blackhole, Relaxed);
    }

    /// Returns the number of bytes that the server has sent since the previous call.
    pub fn take_received_bytes(&self) -> u64 {
        self.state.received_bytes.swap(0, Relaxed)
    }
}

impl Drop for FaultProxy {
    fn drop(&mut self) {
        self.state.is_closed.store(true, Relaxed);
        self.set_disconnected(true);
        TcpStream::connect(("127.0.0.1", self.port)).ok();
    }
}

fn forward_connection(client: TcpStream, target_port: u16, state: &Arc<State>) -> Result<()> {
    let server = TcpStream::connect(("127.0.0.1", target_port))?;
    let established = Instant::now() + Duration::from_micros(state.round_trip_micros.load(Relaxed));
    state.sockets.lock().expect("the mutex is poisoned").push(client.try_clone()?);
    for (from, to, from_server) in [(&client, &server, false), (&server, &client, true)] {
        let mut from = from.try_clone()?;
        let mut to = to.try_clone()?;
        let state = state.clone();
        to.set_nodelay(true)?;
        let (sender, in_flight) = mpsc::sync_channel::<(Instant, Vec<u8>)>(4096);
        thread::spawn(move || {
            let mut buffer = vec![0; 256 << 10];
            while let Ok(count @ 1..) = from.read(&mut buffer) {
                state.received_bytes.fetch_add(if from_server { count as u64 } else { 0 }, Relaxed);
                let due =
                    Instant::now().max(established) + Duration::from_micros(state.round_trip_micros.load(Relaxed) / 2);
                if !state.is_blackhole.load(Relaxed) && sender.send((due, buffer[..count].to_vec())).is_err() {
                    break;
                }
            }
        });
        thread::spawn(move || {
            for (due, bytes) in in_flight {
                thread::sleep(due.saturating_duration_since(Instant::now()));
                if to.write_all(&bytes).is_err() {
                    break;
                }
            }
            to.shutdown(Shutdown::Both).ok();
        });
    }
    Ok(())
}
