//! `oarlock top`. Watches keep a cache, and the screen's tables are worked out from that at most once a second.

mod screen;
mod tables;

use std::collections::BTreeMap;
use std::io::IsTerminal;
use std::time::Duration;

use anyhow::{Context, ensure};
use futures::StreamExt;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{Api, Client, ResourceExt};
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event};
use tokio::sync::{mpsc, watch as latest};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};

use self::screen::{Flow, Screen};
use self::tables::Tables;
use super::connection::{Connection, Schedulers};
use super::leader;
use crate::api::compute_domain::ComputeDomain;
use crate::api::key::Key;
use crate::api::names::object::FLEET_VIEW;
use crate::api::node_devices::NodeDevices;
use crate::api::pod_group::PodGroup;
use crate::api::queue::Queue;
use crate::api::sharing_policy::SharingPolicy;
use crate::client::watch::{self, Change, Watchable};
use crate::client::{Forbidden, request};
use crate::scheduler::cache::{Cache, Update};
use crate::scheduler::ingest::{self, Extent};
use crate::timers;

/// How many changes are taken in between two looks at the keyboard.
const BATCH: usize = 256;

#[derive(Debug, clap::Args)]
pub struct Options {
    #[command(flatten)]
    schedulers: Schedulers,
}

/// A watch would try again for ever, in silence.
async fn check<K: Watchable>(client: &Client) -> anyhow::Result<()> {
    let probed = request::probe(&Api::<K>::all(client.clone())).await;
    probed.map_err(|error| error.about::<K>("list"))
}

pub async fn run(
    options: Options,
    connection: Connection,
    shutdown: impl Future<Output = ()>,
) -> anyhow::Result<bool> {
    ensure!(
        std::io::stdout().is_terminal() && std::io::stdin().is_terminal(),
        "top needs a terminal; `oarlock status` and `oarlock queues` print the same once"
    );
    let client = &connection.client;
    let checked = tokio::try_join!(
        check::<NodeDevices>(client),
        check::<Node>(client),
        check::<Pod>(client),
        check::<PodGroup>(client),
        check::<ComputeDomain>(client),
        check::<SharingPolicy>(client),
        check::<Queue>(client),
    );
    match checked {
        Err(error) if error.is::<Forbidden>() => {
            return Err(error.context(format!("top needs the ClusterRole {FLEET_VIEW}")));
        }
        other => other?,
    };
    let mut terminal = ratatui::try_init().context("cannot take over the terminal")?;
    let shown = tokio::select! {
        shown = show(&mut terminal, options, &connection) => shown,
        () = shutdown => Ok(()),
    };
    ratatui::restore();
    shown.map(|()| true)
}

/// The channel closes when the terminal does.
fn keyboard() -> mpsc::Receiver<Event> {
    let (keys, receiver) = mpsc::channel(64);
    std::thread::spawn(
        move || while event::read().is_ok_and(|event| keys.blocking_send(event).is_ok()) {},
    );
    receiver
}

/// Asking for the Lease also shows whether the API server answers, which the watches keep to themselves.
async fn follow_warning(client: Client, warning: latest::Sender<Option<String>>) {
    loop {
        let now = match leader::is_there(&client).await {
            Ok(has_leader) => (has_leader == Some(false)).then(|| leader::NO_LEADER.into()),
            Err(error) => Some(format!("This may be out of date: {error:#}")),
        };
        warning.send_if_modified(|old| std::mem::replace(old, now) != *old);
        sleep(timers::TOP_LEADER_POLL.get()).await;
    }
}

async fn show(
    terminal: &mut DefaultTerminal,
    options: Options,
    connection: &Connection,
) -> anyhow::Result<()> {
    let (client, mut tasks) = (&connection.client, JoinSet::new());
    let ((warn, mut warning), mut keys) = (latest::channel(None), keyboard());
    tasks.spawn(follow_warning(client.clone(), warn));
    let (sender, mut updates) = mpsc::channel::<(Key, Update)>(BATCH);
    let mut listed = std::pin::pin!(ingest::watch(
        client,
        &sender,
        options.schedulers.names,
        Extent::Fleet,
        &mut tasks
    ));
    let mut queue_changes = watch::changes::<Queue>(Api::all(client.clone()), None).boxed();

    let (mut cache, mut queues, mut screen) =
        (Cache::default(), BTreeMap::new(), Screen::default());
    let (mut is_listed, mut is_stale, mut refresh_at, mut must_draw) =
        (false, true, Instant::now(), true);
    let mut batch = Vec::new();
    loop {
        if std::mem::take(&mut must_draw) {
            terminal.draw(|frame| screen.draw(frame, warning.borrow().as_deref()))?;
        }
        tokio::select! {
            biased;
            event = keys.recv() => {
                if event.is_none_or(|event| screen.handle(&event) == Flow::Quit) {
                    return Ok(());
                }
                must_draw = true;
            }
            () = sleep_until(refresh_at), if is_stale && is_listed => {
                let began = Instant::now();
                screen.show(Tables::of(&cache, &queues.values().cloned().collect::<Vec<_>>(), connection));
                // On a large cluster the tables take long, and must leave most of the time to the keys and the watches.
                refresh_at = Instant::now() + Duration::max(timers::TOP_REFRESH.get(), 4 * began.elapsed());
                (is_stale, must_draw) = (false, true);
            }
            Ok(()) = warning.changed() => must_draw = true,
            Some(change) = queue_changes.next() => {
                match change {
                    Change::Apply(queue) => _ = queues.insert(queue.name_any(), queue),
                    Change::Delete(key) => _ = queues.remove(&key.name),
                    Change::Synced => {}
                }
                is_stale = true;
            }
            _ = updates.recv_many(&mut batch, BATCH) => {
                for (key, update) in batch.drain(..) {
                    cache.apply(&key, update);
                }
                cache.take_events();
                is_stale = true;
            }
            _ = &mut listed, if !is_listed => is_listed = true,
        }
    }
}
