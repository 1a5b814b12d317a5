//! `/metrics`, `/healthz` and `/readyz`.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::Context;
use axum::Router;
use axum::http::{StatusCode, header};
use axum::routing::get;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;
use tokio::net::TcpListener;

use crate::api::metrics::{Kind, Metric};

pub fn registry() -> Registry {
    Registry::with_prefix("oarlock")
}

/// Writes a metric whose series are worked out at each scrape. Each has its labels' values.
pub fn encode_series(
    encoder: &mut DescriptorEncoder,
    metric: Metric,
    rows: Vec<(Vec<String>, f64)>,
) -> std::fmt::Result {
    let counts = metric.kind == Kind::Counter;
    let kind = if counts {
        MetricType::Counter
    } else {
        MetricType::Gauge
    };
    let mut family = encoder.encode_descriptor(metric.name, metric.help, None, kind)?;
    for (values, value) in rows {
        let labels: Vec<_> = metric.labels.iter().copied().zip(values).collect();
        let mut series = family.encode_family(&labels)?;
        if counts {
            series.encode_counter::<NoLabelSet, _, f64>(&value, None)
        } else {
            series.encode_gauge(&value)
        }?;
    }
    Ok(())
}

/// `ready` says why the process is not.
pub async fn serve(
    address: SocketAddr,
    registry: Registry,
    ready: impl Fn() -> Result<(), String> + Clone + Send + Sync + 'static,
) -> anyhow::Result<()> {
    let registry = Arc::new(registry);
    let metrics = async move || {
        let mut text = String::new();
        let encoded = prometheus_client::encoding::text::encode(&mut text, &registry);
        let status = if encoded.is_ok() {
            StatusCode::OK
        } else {
            StatusCode::INTERNAL_SERVER_ERROR
        };
        (
            status,
            [(
                header::CONTENT_TYPE,
                "application/openmetrics-text; version=1.0.0; charset=utf-8",
            )],
            text,
        )
    };
    let readyz = async move || {
        ready()
            .map(|()| "ok\n")
            .map_err(|why| (StatusCode::SERVICE_UNAVAILABLE, why + "\n"))
    };
    let routes = Router::new()
        .route("/metrics", get(metrics))
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(readyz));
    // On a node with IPv6 turned off, "every address" is the IPv4 ones.
    let fallback = address
        .ip()
        .is_unspecified()
        .then(|| SocketAddr::from(([0; 4], address.port())));
    let choices: Vec<_> = [address].into_iter().chain(fallback).collect();
    let listener = TcpListener::bind(&choices[..])
        .await
        .with_context(|| format!("cannot listen on {address} (--metrics-addr)"))?;
    axum::serve(listener, routes)
        .await
        .context("serving metrics")
}
