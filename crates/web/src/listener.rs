//! Accepts HTTP connections on `listen` and `metrics_listen`.

use std::{sync::Arc, time::Duration};

use axum::{
    Router,
    extract::{ConnectInfo, Request},
    serve::Listener,
};
use hyper::{
    body::Incoming,
    server::conn::http1,
    service::{Service, service_fn},
};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use mqwarden_server::Services;
use tokio::{
    io::{self, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    time::timeout,
};

use crate::router::{REQUEST_TIMEOUT, ReloadingRouter, build_metrics_router};

/// How long a closed connection waits for the client to stop sending.
const LINGER_TIMEOUT: Duration = Duration::from_secs(2);

/// Serves `listen`: the console, the API, the health checks and `/metrics`.
pub async fn serve(listener: TcpListener, services: Arc<Services>) {
    let router = Arc::new(ReloadingRouter::new(services));
    accept_connections(listener, move || router.get_router()).await;
}

/// Serves `metrics_listen`: only `/metrics` and the health checks, without authentication.
pub async fn serve_metrics(listener: TcpListener, services: Arc<Services>) {
    let router = build_metrics_router(services);
    accept_connections(listener, move || router.clone()).await;
}

/// Replaces `axum::serve`, which has no header read timeout and so never closes an idle connection.
async fn accept_connections(mut listener: TcpListener, get_router: impl Fn() -> Router + Clone + Send + 'static) {
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(REQUEST_TIMEOUT);
    loop {
        let (mut stream, peer) = Listener::accept(&mut listener).await;
        let get_router = get_router.clone();
        let service = service_fn(move |mut request: Request<Incoming>| {
            request.extensions_mut().insert(ConnectInfo(peer));
            TowerToHyperService::new(get_router()).call(request)
        });
        let builder = builder.clone();
        tokio::spawn(async move {
            builder.serve_connection(TokioIo::new(&mut stream), service).await.ok();
            discard_remaining_input(stream).await;
        });
    }
}

/// Closing a socket with unread input resets the connection, and a client that is still sending a rejected body would
/// then lose the response.
async fn discard_remaining_input(mut stream: TcpStream) {
    stream.shutdown().await.ok();
    timeout(LINGER_TIMEOUT, io::copy(&mut stream, &mut io::sink())).await.ok();
}
