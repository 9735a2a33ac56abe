//! A proxy on loopback that injects faults into mqwarden's requests to a real broker. Other clients are unaffected.

use std::{
    collections::HashMap,
    io::{self, Read, Write},
    net::{TcpListener, TcpStream},
    sync::{Arc, Mutex, MutexGuard},
    thread,
    time::{Duration, Instant},
};

use crate::support::find_free_port;

pub const PRODUCE: i16 = 0;
pub const OFFSET_COMMIT: i16 = 8;
pub const JOIN_GROUP: i16 = 11;
const API_VERSIONS: i16 = 18;
pub const INIT_PRODUCER_ID: i16 = 22;
pub const DESCRIBE_CLUSTER: i16 = 60;

#[derive(Default)]
pub struct Faults {
    /// Omitted from the ApiVersions response.
    pub hidden_api: Option<i16>,
    /// Its requests close the connection without reaching the broker.
    pub blocked_api: Option<i16>,
    /// The next Produce reaches the broker, but its response is lost and every request fails for this long.
    pub outage_after_produce: Option<Duration>,
    pub produce_delay: Duration,
    pub request_counts: HashMap<i16, usize>,
    outage_end: Option<Instant>,
}

pub struct KafkaProxy {
    pub port: u16,
    faults: Arc<Mutex<Faults>>,
}

impl KafkaProxy {
    pub fn start(broker_port: u16) -> Self {
        let proxy = Self { port: find_free_port(), faults: Arc::default() };
        let listener = TcpListener::bind(("127.0.0.1", proxy.port)).unwrap();
        let faults = proxy.faults.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let faults = faults.clone();
                thread::spawn(move || forward_requests(client, broker_port, &faults));
            }
        });
        proxy
    }

    pub fn lock_faults(&self) -> MutexGuard<'_, Faults> {
        self.faults.lock().unwrap()
    }

    pub fn count_requests(&self, api_key: i16) -> usize {
        self.lock_faults().request_counts.get(&api_key).copied().unwrap_or(0)
    }
}

/// Returns a frame with its length prefix.
fn read_frame(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut prefix = [0; 4];
    stream.read_exact(&mut prefix)?;
    let mut frame = prefix.to_vec();
    frame.resize(4 + u32::from_be_bytes(prefix) as usize, 0);
    stream.read_exact(&mut frame[4..])?;
    Ok(frame)
}

fn forward_requests(mut client: TcpStream, broker_port: u16, faults: &Mutex<Faults>) -> io::Result<()> {
    let mut upstream = TcpStream::connect(("127.0.0.1", broker_port))?;
    client.set_nodelay(true)?;
    upstream.set_nodelay(true)?;
    loop {
        let request = read_frame(&mut client)?;
        let api_key = i16::from_be_bytes([request[4], request[5]]);
        let is_mqwarden = request[12..].starts_with(b"\0\x08mqwarden");
        if is_mqwarden {
            let mut faults = faults.lock().unwrap();
            *faults.request_counts.entry(api_key).or_default() += 1;
            if faults.blocked_api == Some(api_key) || faults.outage_end.is_some_and(|end| Instant::now() < end) {
                return Ok(());
            }
            let delay = if api_key == PRODUCE { faults.produce_delay } else { Duration::ZERO };
            drop(faults);
            // The injected latency is the input.
            thread::sleep(delay);
        }
        upstream.write_all(&request)?;
        let mut response = read_frame(&mut upstream)?;
        if is_mqwarden {
            let mut faults = faults.lock().unwrap();
            if let Some(duration) = faults.outage_after_produce.take_if(|_| api_key == PRODUCE) {
                faults.outage_end = Some(Instant::now() + duration);
                return Ok(());
            }
            if let Some(hidden_api) = faults.hidden_api.filter(|_| api_key == API_VERSIONS) {
                // Version 0 has a 14-byte prefix, then the key, minimum version and maximum version of each API.
                for entry in response[14..].chunks_mut(6).filter(|entry| entry[..2] == hidden_api.to_be_bytes()) {
                    entry[..2].copy_from_slice(&i16::MAX.to_be_bytes());
                }
            }
        }
        client.write_all(&response)?;
    }
}
