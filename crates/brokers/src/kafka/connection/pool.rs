//! A pool of connections, each of which serves one caller at a time. A broker answers the requests of a connection in
//! order, so a caller never waits behind another's request.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use foldhash::HashMap;
use kafka_protocol::protocol::Request;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::Connection;
use crate::{Authenticator, Broker, Settings, net::Dialer};

/// Applies to the most recently used connection to each broker. It is below the idle timeouts of load balancers.
const LAST_IDLE_TTL: Duration = Duration::from_secs(60);
/// Applies to the other connections.
const SURPLUS_IDLE_TTL: Duration = Duration::from_secs(5);

#[derive(Default)]
struct IdleConnections {
    /// Each with the time of its release, oldest first.
    by_address: HashMap<String, Vec<(Instant, Connection)>>,
    has_expiry_task: bool,
}

pub struct ConnectionPool {
    dialer: Dialer,
    authenticator: Option<Authenticator>,
    idle: Arc<Mutex<IdleConnections>>,
}

impl ConnectionPool {
    pub fn new(settings: &Settings) -> Result<Self> {
        let Broker::Kafka { sasl, .. } = &settings.broker else {
            bail!("expected Kafka settings, found {:?}", settings.kind())
        };
        Ok(Self { dialer: Dialer::new(settings)?, authenticator: sasl.clone(), idle: Arc::default() })
    }

    /// Returns an empty pool with the same settings.
    pub fn clone_empty(&self) -> Self {
        Self { dialer: self.dialer.clone(), authenticator: self.authenticator.clone(), idle: Arc::default() }
    }

    pub fn timeout(&self) -> Duration {
        self.dialer.timeout
    }

    pub fn uses_sasl(&self) -> bool {
        self.authenticator.is_some()
    }

    pub async fn open(&self, address: &str) -> Result<Connection> {
        // Boxed, so that this rare path does not enlarge the future of every request.
        let open = Box::pin(Connection::open(&self.dialer, address, self.authenticator.as_ref()));
        open.await.with_context(|| address.to_owned())
    }

    fn pop_idle(&self, address: &str) -> Option<Connection> {
        self.idle.lock().by_address.get_mut(address)?.pop().map(|(_, connection)| connection)
    }

    /// Returns an idle connection that is ready for a request.
    pub async fn take_idle(&self, address: &str) -> Option<Connection> {
        loop {
            let mut connection = self.pop_idle(address)?;
            if !connection.is_closed() {
                return connection.wait_until_ready().await.ok().map(|()| connection);
            }
        }
    }

    pub async fn acquire(&self, address: &str) -> Result<Connection> {
        match self.take_idle(address).await {
            Some(connection) => Ok(connection),
            None => self.open(address).await,
        }
    }

    /// No response may be outstanding on `connection`.
    pub fn release(&self, address: &str, mut connection: Connection) {
        connection.timeout = self.timeout();
        let mut idle = self.idle.lock();
        idle.by_address.entry(address.to_owned()).or_default().push((Instant::now(), connection));
        if !std::mem::replace(&mut idle.has_expiry_task, true) {
            tokio::spawn(close_expired_connections(Arc::downgrade(&self.idle)));
        }
    }

    pub fn close_idle(&self) {
        self.idle.lock().by_address.clear();
    }

    /// Call it when a connection to `address` has failed, since the idle ones have probably failed too.
    pub fn close_idle_to(&self, address: &str) {
        self.idle.lock().by_address.remove(address);
    }

    /// Sends one request. `extra_timeout` is for a request whose response the broker delays by design.
    pub async fn call<R: Request>(
        &self,
        address: &str,
        request: &R,
        max_version: i16,
        extra_timeout: Duration,
    ) -> Result<R::Response> {
        let mut connection = self.acquire(address).await?;
        connection.timeout += extra_timeout;
        let response = connection.call(request, max_version).await.inspect_err(|_| self.close_idle_to(address))?;
        self.release(address, connection);
        Ok(response)
    }
}

async fn close_expired_connections(idle: Weak<Mutex<IdleConnections>>) {
    loop {
        sleep(SURPLUS_IDLE_TTL).await;
        if !idle.upgrade().is_some_and(|idle| idle.lock().remove_expired(Instant::now())) {
            return;
        }
    }
}

impl IdleConnections {
    /// Returns whether any connection remains.
    fn remove_expired(&mut self, now: Instant) -> bool {
        self.by_address.retain(|_, connections| {
            let last = connections.pop().filter(|(released_at, _)| now < *released_at + LAST_IDLE_TTL);
            connections.retain(|(released_at, _)| now < *released_at + SURPLUS_IDLE_TTL);
            connections.extend(last);
            !connections.is_empty()
        });
        self.has_expiry_task = !self.by_address.is_empty();
        self.has_expiry_task
    }
}
