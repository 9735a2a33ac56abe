//! An HTTP server for routes and webhooks, with scripted response statuses. It records every request.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use anyhow::{Result, anyhow};

const THREAD_COUNT: usize = 24;

#[derive(Clone, Debug)]
pub struct Request {
    /// Keyed by lower-case name.
    pub headers: HashMap<String, String>,
    pub body: String,
    pub status: u16,
}

pub struct Endpoint {
    pub url: String,
    requests: Arc<Mutex<Vec<Request>>>,
    server: Arc<tiny_http::Server>,
}

impl Endpoint {
    /// `get_status` maps a request body to the response status.
    pub fn start(get_status: impl Fn(&str) -> u16 + Send + Sync + 'static) -> Result<Self> {
        let address = format!("127.0.0.1:{}", crate::find_free_port());
        let server = Arc::new(tiny_http::Server::http(&address).map_err(|error| anyhow!(error))?);
        let requests = Arc::<Mutex<Vec<Request>>>::default();
        let get_status = Arc::new(get_status);
        for _ in 0..THREAD_COUNT {
            let server = server.clone();
            let requests = requests.clone();
            let get_status = get_status.clone();
            std::thread::spawn(move || {
                for mut request in server.incoming_requests() {
                    let mut body = Vec::new();
                    if request.as_reader().read_to_end(&mut body).is_err()
                        || body.len() != request.body_length().unwrap_or(0)
                    {
                        continue;
                    }
                    let headers = request
                        .headers()
                        .iter()
                        .map(|header| (header.field.to_string().to_lowercase(), header.value.to_string()));
                    let headers = headers.collect();
                    let body = String::from_utf8_lossy(&body).into_owned();
                    let status = get_status(&body);
                    requests.lock().expect("the mutex is poisoned").push(Request { headers, body, status });
                    request.respond(tiny_http::Response::empty(status)).ok();
                }
            });
        }
        Ok(Self { url: format!("http://{address}/hook?token=secret-token"), requests, server })
    }

    pub fn requests(&self) -> Vec<Request> {
        self.requests.lock().expect("the mutex is poisoned").clone()
    }

    pub fn count_accepted_requests(&self) -> usize {
        self.requests.lock().expect("the mutex is poisoned").iter().filter(|request| request.status < 300).count()
    }

    /// Returns the requests that got a 2xx status.
    pub fn get_accepted_requests(&self) -> Vec<Request> {
        self.requests().into_iter().filter(|request| request.status < 300).collect()
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        (0..THREAD_COUNT).for_each(|_| self.server.unblock());
    }
}
