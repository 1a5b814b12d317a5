//! Stands between one process and the API server, and goes wrong on request.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures::{StreamExt, stream};
use http::{Method, Request, Response};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Bytes, Frame, Incoming};
use hyper_util::rt::TokioIo;
use kube::Client;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::json;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::RUNTIME;
use super::kube::Kube;

type Reply = Response<UnsyncBoxBody<Bytes, Infallible>>;

pub struct Faults {
    /// Reads of the resources with these plurals, watches included, are held up.
    pub stalled: Vec<&'static str>,
    /// The chance that a call is refused, or that a write's reply is lost.
    pub flakiness: f64,
    /// Each refuses one write to a path with this ending as a conflict, though nothing has changed.
    pub conflicts: Vec<&'static str>,
    /// The longest that a watch holds back its next events.
    pub watch_delay: Duration,
    /// How long each Binding takes to reach the API server.
    pub binding_delay: Duration,
    /// Raising it ends every watch as too old, so that its client lists again.
    pub relists: u32,
    /// Once this many writes have been made, the last is not answered and no other is made.
    pub write_limit: Option<usize>,
    /// The writes that reached the API server, but the Lease's.
    pub writes: Vec<String>,
    /// Changes each object that is read, as a newer API server would have it.
    pub rewrite: Option<fn(&mut serde_json::Value)>,
    /// The alpha and beta versions of the first API group are served by the second, and appear under the first's name.
    pub alias: Option<(&'static str, &'static str)>,
    random: StdRng,
}

pub struct Proxy {
    pub address: SocketAddr,
    faults: watch::Sender<Faults>,
    _server: JoinSet<()>,
}

enum Fate {
    Pass,
    Refuse(u16),
    LoseReply,
    Hang { written: bool },
}

impl Proxy {
    /// Its callers act as the user of `kubeconfig`.
    pub fn start(address: SocketAddr, kubeconfig: &Path, seed: u64) -> Result<Self> {
        let (upstream, listener) = (
            Kube::connect(kubeconfig)?.client,
            RUNTIME.block_on(TcpListener::bind(address))?,
        );
        let (random, address) = (StdRng::seed_from_u64(seed), listener.local_addr()?);
        let calm = Faults {
            stalled: Vec::new(),
            flakiness: 0.0,
            conflicts: Vec::new(),
            watch_delay: Duration::ZERO,
            binding_delay: Duration::ZERO,
            relists: 0,
            write_limit: None,
            writes: Vec::new(),
            rewrite: None,
            alias: None,
            random,
        };
        let faults = watch::Sender::new(calm);
        let (shared, mut server) = (Arc::new((upstream, faults.clone())), JoinSet::new());
        let accept = async move {
            let mut connections = JoinSet::new();
            while let Ok((stream, _)) = listener.accept().await {
                _ = stream.set_nodelay(true);
                let shared = Arc::clone(&shared);
                let service = hyper::service::service_fn(move |request| {
                    forward(request, Arc::clone(&shared))
                });
                connections.spawn(
                    hyper::server::conn::http1::Builder::new()
                        .serve_connection(TokioIo::new(stream), service),
                );
                while connections.try_join_next().is_some() {}
            }
        };
        server.spawn_on(accept, RUNTIME.handle());
        Ok(Self {
            address,
            faults,
            _server: server,
        })
    }

    pub fn write_kubeconfig(&self, path: &Path) -> Result<()> {
        let cluster =
            json!({"name": "proxy", "cluster": {"server": format!("http://{}", self.address)}});
        let context = json!({"name": "proxy", "context": {"cluster": "proxy"}});
        Ok(std::fs::write(
            path,
            json!({"current-context": "proxy", "clusters": [cluster], "contexts": [context]})
                .to_string(),
        )?)
    }

    pub fn set(&self, change: impl FnOnce(&mut Faults)) {
        self.faults.send_modify(change);
    }

    pub fn writes(&self) -> Vec<String> {
        self.faults.borrow().writes.clone()
    }
}

impl Faults {
    fn fate(&mut self, method: &Method, path: &str) -> Fate {
        let write = method != Method::GET && !path.contains("/leases");
        let spent = |faults: &Self| {
            faults
                .write_limit
                .is_some_and(|limit| faults.writes.len() >= limit)
        };
        if write && spent(self) {
            return Fate::Hang { written: false };
        }
        if let Some(at) = self
            .conflicts
            .iter()
            .position(|ending| write && path.ends_with(ending))
        {
            self.conflicts.remove(at);
            return Fate::Refuse(409);
        }
        let fate = match self
            .random
            .random_bool(self.flakiness)
            .then(|| self.random.random_range(0..6))
        {
            Some(0) if write => return Fate::Refuse(409),
            Some(1) => return Fate::Refuse(429),
            Some(2) => return Fate::Refuse(500),
            Some(3) => return Fate::Refuse(503),
            Some(_) => Fate::LoseReply,
            None => Fate::Pass,
        };
        self.writes
            .extend(write.then(|| format!("{method} {path}")));
        if write && spent(self) {
            Fate::Hang { written: true }
        } else {
            fate
        }
    }
}

/// Changes nothing that another task waits for.
fn quietly<T: Default>(faults: &watch::Sender<Faults>, change: impl FnOnce(&mut Faults) -> T) -> T {
    let mut result = T::default();
    faults.send_if_modified(|faults| {
        result = change(faults);
        false
    });
    result
}

fn failure(code: u16, reason: &str) -> serde_json::Value {
    json!({"kind": "Status", "apiVersion": "v1", "status": "Failure", "code": code, "reason": reason, "message": "injected"})
}

async fn unstalled(faults: &watch::Sender<Faults>, path: &str) {
    _ = faults
        .subscribe()
        .wait_for(|faults| !faults.stalled.iter().any(|plural| path.ends_with(plural)))
        .await;
}

/// `body` is a list, an object, or a watch's events.
fn rewritten(faults: &watch::Sender<Faults>, body: Vec<u8>) -> Vec<u8> {
    let Some(rewrite) = faults.borrow().rewrite else {
        return body;
    };
    let mut lines = String::new();
    for mut value in serde_json::Deserializer::from_slice(&body)
        .into_iter::<serde_json::Value>()
        .flatten()
    {
        if let Some(items) = value
            .get_mut("items")
            .and_then(|items| items.as_array_mut())
        {
            items.iter_mut().for_each(rewrite);
        }
        // As from the API server, an event's type comes first.
        let line = match value.get_mut("object").map(serde_json::Value::take) {
            Some(mut object) => {
                rewrite(&mut object);
                format!(r#"{{"type":{},"object":{object}}}"#, value["type"])
            }
            None => value.to_string(),
        };
        lines.push_str(&line);
        lines.push('\n');
    }
    match faults.borrow().alias {
        Some((group, served_by)) => lines.replace(served_by, group).into_bytes(),
        None => lines.into_bytes(),
    }
}

/// An error hangs up on the caller.
async fn forward(
    request: Request<Incoming>,
    shared: Arc<(Client, watch::Sender<Faults>)>,
) -> Result<Reply> {
    let ((mut head, body), (upstream, faults)) = (request.into_parts(), &*shared);
    let (path, is_watch) = (
        head.uri.path().to_owned(),
        head.uri
            .query()
            .is_some_and(|query| query.contains("watch=true")),
    );
    let (body, relists) = (body.collect().await?.to_bytes(), faults.borrow().relists);
    head.headers.remove("host");
    if let Some((group, served_by)) = faults.borrow().alias.filter(|_| !path.contains("/v1/")) {
        head.uri = head.uri.to_string().replace(group, served_by).parse()?;
    }
    if head.method == Method::GET {
        unstalled(faults, &path).await;
    }
    if path.ends_with("/binding") {
        let delay = faults.borrow().binding_delay;
        tokio::time::sleep(delay).await;
    }
    let fate =
        quietly(faults, |faults| Some(faults.fate(&head.method, &path))).unwrap_or(Fate::Pass);
    let send = upstream.send(Request::from_parts(head, body.into()));
    let (mut head, body) = match fate {
        Fate::Pass => send.await?.into_parts(),
        Fate::Refuse(code) => {
            return Ok(Response::builder()
                .status(code)
                .body(Full::from(failure(code, "Injected").to_string()).boxed_unsync())?);
        }
        Fate::LoseReply => anyhow::bail!("lost a reply of {}", send.await?.status()),
        Fate::Hang { written } => {
            if written {
                send.await?;
            }
            // The caller is about to be killed. If it is spared, it is hung up on.
            _ = faults
                .subscribe()
                .wait_for(|faults| faults.write_limit.is_none())
                .await;
            anyhow::bail!("the limit was lifted");
        }
    };
    if !is_watch || !head.status.is_success() {
        let body = rewritten(faults, body.collect().await?.to_bytes().into());
        head.headers.remove("content-length");
        return Ok(Response::from_parts(head, Full::from(body).boxed_unsync()));
    }
    let next = move |state: Option<(kube::client::Body, Vec<u8>)>| {
        let (faults, path) = (shared.1.clone(), path.clone());
        async move {
            let ((mut body, mut held), mut changes) = (state?, faults.subscribe());
            let frame = tokio::select! {
                frame = body.frame() => frame?.ok()?,
                () = async { _ = changes.wait_for(|faults| faults.relists != relists).await } => {
                    return Some((format!("{}\n", json!({"type": "ERROR", "object": failure(410, "Expired")})).into_bytes(), None));
                }
            };
            tokio::time::sleep(quietly(&faults, |faults| {
                faults
                    .watch_delay
                    .mul_f64(faults.random.random::<f64>().powi(3))
            }))
            .await;
            unstalled(&faults, &path).await;
            // Only whole events go out, so that the last one can follow any of them.
            held.extend(frame.into_data().ok()?);
            let rest = held.split_off(
                held.iter()
                    .rposition(|byte| *byte == b'\n')
                    .map_or(0, |end| end + 1),
            );
            Some((rewritten(&faults, held), Some((body, rest))))
        }
    };
    let events = stream::unfold(Some((body, Vec::new())), next)
        .map(|bytes| Ok(Frame::data(Bytes::from(bytes))));
    Ok(Response::from_parts(
        head,
        StreamBody::new(events).boxed_unsync(),
    ))
}
