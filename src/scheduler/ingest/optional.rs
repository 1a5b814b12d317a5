//! Kinds that a cluster may lack, or that the operator's role may not cover. Each is followed from when it can be listed.

use std::collections::HashSet;

use futures::FutureExt;
use futures::future::BoxFuture;
use kube::{Api, Client};
use tokio::task::JoinSet;

use super::{Feed, Message};
use crate::api::workload::SourceKind;
use crate::client::watch::Watchable;
use crate::client::{call, request};
use crate::scheduler::cache::Update;
use crate::scheduler::source::{GangSource, Object, SourceVisitor};
use crate::timers;

struct OptionalKind<M> {
    api_version: String,
    source: Option<SourceKind>,
    can_list: fn(Client) -> BoxFuture<'static, bool>,
    follow: fn(&mut Feed<M>),
    is_followed: bool,
}

pub(super) struct OptionalKinds<M> {
    kinds: Vec<OptionalKind<M>>,
    serves_volcano: bool,
}

impl<M: Message> SourceVisitor for OptionalKinds<M> {
    fn visit<S: GangSource>(&mut self) {
        // A group with no pods names no scheduler, so only one scheduler of a cluster may answer it.
        if S::KIND == SourceKind::VolcanoGroup && !self.serves_volcano {
            return;
        }
        self.push::<Object<S>>(Some(S::KIND), |feed| {
            feed.kind(|_, object: Option<Object<S>>| {
                Update::Source(S::KIND, object.map(S::describe))
            });
        });
    }
}

impl<M: Message> OptionalKinds<M> {
    pub fn new(serves_volcano: bool) -> Self {
        Self {
            kinds: Vec::new(),
            serves_volcano,
        }
    }

    pub fn add<K: Watchable>(&mut self, follow: fn(&mut Feed<M>)) {
        self.push::<K>(None, follow);
    }

    /// For a kind whose objects restrain gangs. Taking a busy API server's error for its absence would let them all start.
    pub fn add_vital<K: Watchable>(&mut self, follow: fn(&mut Feed<M>)) {
        self.push::<K>(None, follow);
        if let Some(kind) = self.kinds.last_mut() {
            kind.can_list = |client| exists::<K>(client).boxed();
        }
    }

    fn push<K: Watchable>(&mut self, source: Option<SourceKind>, follow: fn(&mut Feed<M>)) {
        self.kinds.push(OptionalKind {
            api_version: K::api_version(&()).into(),
            source,
            can_list: |client| {
                async { request::probe(&Api::<K>::all(client)).await.is_ok() }.boxed()
            },
            follow,
            is_followed: false,
        });
    }

    /// Follows those that are there, and unless the feed only lists, the others when they come.
    pub async fn follow(mut self, feed: &mut Feed<'_, M>) {
        self.follow_new(feed).await;
        if feed.once {
            return;
        }
        let (client, updates) = (feed.client.clone(), feed.updates.clone());
        feed.tasks.spawn(async move {
            let mut tasks = JoinSet::new();
            // A watch ends only with the process.
            while tasks.try_join_next().is_none() {
                tokio::time::sleep(timers::OPTIONAL_KIND_POLL.get()).await;
                let mut feed = Feed {
                    client: &client,
                    updates: updates.clone(),
                    tasks: &mut tasks,
                    once: false,
                    synced: Vec::new(),
                };
                self.follow_new(&mut feed).await;
            }
        });
    }

    async fn follow_new(&mut self, feed: &mut Feed<'_, M>) {
        let served = served_versions(feed.client).await;
        let mut covered = HashSet::new();
        for kind in &mut self.kinds {
            let is_served = served
                .as_ref()
                .is_none_or(|served| served.contains(&kind.api_version));
            if !is_served || kind.source.is_some_and(|source| covered.contains(&source)) {
                continue;
            }
            if !kind.is_followed && (kind.can_list)(feed.client.clone()).await {
                kind.is_followed = true;
                (kind.follow)(feed);
            }
            covered.extend(kind.source.filter(|_| kind.is_followed));
        }
    }
}

/// Asks again after each passing error. Like the watches of the other kinds, it holds the operator's start up meanwhile.
async fn exists<K: Watchable>(client: Client) -> bool {
    let api = Api::<K>::all(client);
    loop {
        match request::probe(&api).await {
            Err(error) if error.is_transient() => {
                tracing::warn!("cannot list {}: {error}", K::plural(&()));
                tokio::time::sleep(timers::RECONCILE_RETRY.get()).await;
            }
            answer => return answer.is_ok(),
        }
    }
}

/// `None` when discovery fails, so that every kind is tried.
async fn served_versions(client: &Client) -> Option<HashSet<String>> {
    let groups = call(client.list_api_groups()).await.ok()?.groups;
    let versions = groups.into_iter().flat_map(|group| group.versions);
    Some(
        versions
            .map(|version| version.group_version)
            .chain(["v1".into()])
            .collect(),
    )
}
