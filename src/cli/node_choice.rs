//! The arguments by which `idlest` and `audit` are given their nodes.

use std::collections::BTreeSet;

use anyhow::bail;
use k8s_openapi::api::core::v1::Node;
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};

use crate::client::watch;
use crate::model::list_of;

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Nodes {
    /// The nodes to look at. By default all.
    #[arg(value_name = "NODE")]
    names: Vec<String>,
    /// Only the nodes with these labels, as in kubectl.
    #[arg(short = 'l', long, env = "OARLOCK_SELECTOR")]
    selector: Option<String>,
}

impl Nodes {
    pub async fn choose(&self, client: &Client) -> anyhow::Result<BTreeSet<String>> {
        let (params, mut found) = (
            ListParams {
                label_selector: self.selector.clone(),
                ..ListParams::default()
            },
            BTreeSet::new(),
        );
        watch::list(Api::all(client.clone()), params, |node: Node| {
            _ = found.insert(node.name_any());
        })
        .await?;
        let unknown = list_of(self.names.iter().filter(|name| !found.contains(*name)));
        if !unknown.is_empty() {
            bail!(
                "there is no node {unknown}{}",
                self.selector
                    .as_ref()
                    .map(|labels| format!(" with {labels}"))
                    .unwrap_or_default()
            );
        }
        Ok(if self.names.is_empty() {
            found
        } else {
            self.names.iter().cloned().collect()
        })
    }

    pub fn is_named(&self, node: &str) -> bool {
        self.names.iter().any(|name| name == node)
    }
}
