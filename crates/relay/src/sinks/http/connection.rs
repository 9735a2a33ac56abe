//! One of hyper's HTTP/1.1 connections, driven by the task that sends a request on it.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    task::{Context, Poll, Waker},
};

use bytes::Bytes;
use futures::{FutureExt, future::BoxFuture};
use http::header::{RETRY_AFTER, WWW_AUTHENTICATE};
use http_body_util::{BodyExt, Full, Limited};
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use mqwarden_brokers::net::Stream;
use tokio::task::coop::unconstrained;

use super::status::Response;

pub type Request = http::Request<Full<Bytes>>;

pub struct Connection {
    sender: SendRequest<Full<Bytes>>,
    /// Performs the I/O. `None` once the connection has ended. It is exempt from the task's budget, so that `is_idle`
    /// always sees a close.
    driver: Option<BoxFuture<'static, hyper::Result<()>>>,
}

impl Connection {
    pub fn open(stream: Box<dyn Stream>) -> BoxFuture<'static, hyper::Result<Self>> {
        let handshake = http1::handshake::<_, Full<Bytes>>(TokioIo::new(stream));
        handshake
            .map(|result| result.map(|(sender, driver)| Self { sender, driver: Some(unconstrained(driver).boxed()) }))
            .boxed()
    }

    /// Returns whether the connection is open and has no request in progress. It makes a system call only if the
    /// runtime has seen the socket become readable.
    pub fn is_idle(&mut self) -> bool {
        poll_driver(&mut self.driver, &mut Context::from_waker(Waker::noop()));
        self.driver.is_some() && self.sender.is_ready()
    }

    /// Sets `response` as soon as its head arrives, so that the status outlasts an error or a cancellation.
    pub async fn exchange(
        &mut self,
        request: Request,
        max_body_bytes: usize,
        response: &mut Option<Response>,
    ) -> hyper::Result<()> {
        let Self { sender, driver } = self;
        // Only the driver advances this future, so it needs no waker. With one, each response would wake the task that
        // is already running. `unconstrained` keeps the runtime from suspending it, which would need a waker.
        let mut transfer = pin!(unconstrained(transfer(sender, request, max_body_bytes, response)));
        let mut driver_error = None;
        let result = poll_fn(|context| {
            let mut poll_transfer = || transfer.as_mut().poll(&mut Context::from_waker(Waker::noop()));
            if let Poll::Ready(result) = poll_transfer() {
                return Poll::Ready(result);
            }
            if let Some(error) = poll_driver(driver, context) {
                driver_error = Some(error);
            }
            poll_transfer()
        })
        .await;
        result.map_err(|error| driver_error.unwrap_or(error))
    }
}

/// Drops `driver` when it ends, which fails a request in progress. Returns its error, if it has ended with one.
fn poll_driver(
    driver: &mut Option<BoxFuture<'static, hyper::Result<()>>>,
    context: &mut Context,
) -> Option<hyper::Error> {
    let Poll::Ready(result) = Pin::new(driver.as_mut()?).poll(context) else { return None };
    *driver = None;
    result.err()
}

async fn transfer(
    sender: &mut SendRequest<Full<Bytes>>,
    request: Request,
    max_body_bytes: usize,
    response: &mut Option<Response>,
) -> hyper::Result<()> {
    sender.ready().await?;
    let (head, body) = sender.send_request(request).await?.into_parts();
    let retry_after_seconds = head.headers.get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
    let has_challenge = head.headers.contains_key(WWW_AUTHENTICATE);
    let response =
        response.insert(Response { status: head.status.as_u16(), retry_after_seconds, has_challenge, body: None });
    response.body = Limited::new(body, max_body_bytes).collect().await.ok().map(|body| body.to_bytes());
    // A server that reports success early may still be reading the request.
    if response.is_success() && response.body.is_some() {
        sender.ready().await?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};

    use super::*;

    const PIPE_BYTES: usize = 1000;
    const MAX_BODY_BYTES: usize = 5;

    /// Sends a request of `body_bytes`, and writes `reply` once the start of the request has arrived.
    async fn exchange_request(
        connection: &mut Connection,
        server: &mut DuplexStream,
        body_bytes: usize,
        reply: &str,
    ) -> Response {
        let mut response = None;
        let request = Request::new(Full::new(vec![0; body_bytes].into()));
        let respond = async {
            assert!(server.read(&mut [0; PIPE_BYTES]).await.unwrap() > 0);
            server.write_all(reply.as_bytes()).await.unwrap();
        };
        let (result, ()) = tokio::join!(connection.exchange(request, MAX_BODY_BYTES, &mut response), respond);
        result.unwrap();
        response.unwrap()
    }

    #[tokio::test]
    async fn early_rejection_ends_the_upload() {
        let (client, mut server) = duplex(PIPE_BYTES);
        let mut connection = Connection::open(Box::new(client)).await.unwrap();
        let reply = "HTTP/1.1 413 \r\nContent-Length: 0\r\n\r\n";
        assert_eq!(exchange_request(&mut connection, &mut server, PIPE_BYTES * 9, reply).await.status, 413);
    }

    #[tokio::test]
    async fn connection_is_reused_until_it_closes_and_an_oversized_body_is_omitted() {
        let (client, mut server) = duplex(PIPE_BYTES);
        let mut connection = Connection::open(Box::new(client)).await.unwrap();
        let reply = "HTTP/1.1 200 \r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n1\r\nb\r\n1\r\nc\r\n0\r\n\r\n";
        for _ in 0..200 {
            assert_eq!(exchange_request(&mut connection, &mut server, 0, reply).await.body.unwrap(), "abc");
            assert!(connection.is_idle());
        }
        let reply = "HTTP/1.1 200 \r\nContent-Length: 6\r\n\r\n123456";
        assert_eq!(exchange_request(&mut connection, &mut server, 0, reply).await.body, None);
        drop(server);
        assert!(!connection.is_idle());
    }
}
