//! `nvidia-imex` and `nvidia-imex-ctl`. The daemons connect to each other and compare their node maps.

use std::collections::{BTreeSet, HashMap};
use std::io::{Write, read_to_string};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{sleep, spawn};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use oarlock_hardware::{Fault, IMEX_CAPABILITY, IMEX_RECOVERY_FILE, NODE, Sim};
use serde_json::{Map, Value, json};
use signal_hook::consts::{SIGTERM, SIGUSR1};

const START_TIME: Duration = Duration::from_millis(500);
const RELOAD_WINDOW: Duration = Duration::from_secs(5);
const ROUND: Duration = Duration::from_millis(250);

struct Config {
    settings: HashMap<String, String>,
    address: Ipv4Addr,
    root: PathBuf,
    hosts: PathBuf,
}

impl Config {
    fn read(sim: &Sim, path: &str) -> anyhow::Result<Self> {
        let text = std::fs::read_to_string(path).with_context(|| format!("cannot open {path}"))?;
        let settings = text
            .lines()
            .filter_map(|line| line.split_once('='))
            .map(|(key, value)| (key.into(), value.into()))
            .collect();
        let root: PathBuf = sim.root().into();
        // Without root nothing can be mounted over /etc/hosts, so the file is read where the agent wrote it.
        let hosts = if root == Path::new("/") {
            "/etc/hosts".into()
        } else {
            Path::new(path).with_file_name("hosts")
        };
        Ok(Self {
            settings,
            address: sim.hardware()?.address,
            root,
            hosts,
        })
    }

    fn get(&self, key: &str) -> anyhow::Result<&str> {
        self.settings
            .get(key)
            .map(String::as_str)
            .with_context(|| format!("{key} is not set"))
    }

    fn command_port(&self) -> anyhow::Result<u16> {
        ensure!(
            self.get("IMEX_CMD_ENABLED")? == "1",
            "the command service is off"
        );
        Ok(self.get("IMEX_CMD_PORT")?.parse()?)
    }

    /// Simulated nodes share one network. So each has its own address for every interface, and for its loopback that
    /// address with another port.
    fn command_address(&self) -> anyhow::Result<SocketAddr> {
        let (port, given) = (
            self.command_port()?,
            self.get("IMEX_CMD_BIND_INTERFACE_IP")?,
        );
        let given = given.parse().unwrap_or(Ipv4Addr::UNSPECIFIED);
        Ok(if self.address.is_loopback() {
            (self.address, port + u16::from(given.is_loopback())).into()
        } else {
            (given, port).into()
        })
    }

    fn map(&self) -> anyhow::Result<String> {
        Ok(std::fs::read_to_string(self.get("IMEX_NODE_CONFIG_FILE")?)?)
    }

    fn resolve(&self, names: &[&str]) -> Vec<Option<Ipv4Addr>> {
        let hosts = std::fs::read_to_string(&self.hosts).unwrap_or_default();
        let lookup = |name: &str| {
            hosts
                .lines()
                .filter_map(|line| line.split_once(' '))
                .find(|(_, known)| *known == name)?
                .0
                .parse()
                .ok()
        };
        names
            .iter()
            .map(|name| name.parse().ok().or_else(|| lookup(name)))
            .collect()
    }
}

fn serve(listener: TcpListener, reply: impl Fn() -> String + Send + 'static) {
    spawn(move || {
        listener
            .incoming()
            .flatten()
            .for_each(|mut stream| _ = stream.write_all(reply().as_bytes()));
    });
}

fn fetch(address: SocketAddr) -> std::io::Result<String> {
    let stream = TcpStream::connect_timeout(&address, ROUND)?;
    stream.set_read_timeout(Some(Duration::from_secs(2)))?;
    read_to_string(stream)
}

pub fn daemon(sim: &Sim, args: &[&str]) -> anyhow::Result<()> {
    let ["-c", path] = args else {
        bail!("usage: nvidia-imex -c <config>")
    };
    let config = Config::read(sim, path)?;
    ensure!(
        config.get("DAEMONIZE")? == "0",
        "the simulated daemon only runs in the foreground"
    );
    ensure!(
        !sim.has(NODE, Fault::ImexExits),
        "[ERROR] NvGpu Library version is not matching with current GPU driver version"
    );
    ensure!(
        config.root.join(IMEX_CAPABILITY).exists(),
        "[ERROR] cannot open /{IMEX_CAPABILITY}"
    );
    crate::cuda::attach(sim, NODE)?;
    let map = config.map()?;
    let names: Vec<&str> = map.lines().collect();
    ensure!(
        !sim.has(NODE, Fault::OldDriver)
            || names.iter().all(|name| name.parse::<Ipv4Addr>().is_ok()),
        "[ERROR] invalid IP address in the nodes file"
    );
    let mut addresses = config.resolve(&names);
    let own = addresses
        .iter()
        .position(|address| *address == Some(config.address))
        .context("[ERROR] no line of the nodes file is this node")?;
    let port: u16 = config.get("SERVER_PORT")?.parse()?;
    let peers = TcpListener::bind((config.address, port))
        .with_context(|| format!("[ERROR] cannot bind port {port}"))?;
    println!("[INFO] Identified this node as ID {own}");

    // Until the handler is in place, SIGUSR1 kills the process.
    sleep(START_TIME);
    sim.stall(NODE, Fault::ImexStaysUnready);
    let reload = Arc::new(AtomicBool::new(false));
    signal_hook::flag::register(SIGUSR1, Arc::clone(&reload))?;
    let greeting = map.clone();
    serve(peers, move || greeting.clone());
    let connection = |address: &Option<Ipv4Addr>| {
        let reachable = address.filter(|address| !sim.has(&address.to_string(), Fault::LinkCut));
        match reachable.and_then(|address| fetch((address, port).into()).ok()) {
            Some(theirs) if theirs == map => "CONNECTED",
            Some(_) => "MISMATCH",
            None => "RECOVERING",
        }
    };
    let mut recovery = Recovery::read(&config, &map);
    for line in &recovery.importers {
        while connection(&config.resolve(&names)[*line]) != "CONNECTED" {
            sleep(ROUND);
        }
    }
    let stop = Arc::new(AtomicBool::new(false));
    signal_hook::flag::register(SIGTERM, Arc::clone(&stop))?;
    let report = Arc::new(Mutex::new(json!({})));
    let latest = Arc::clone(&report);
    sim.note("imex ready");
    serve(TcpListener::bind(config.command_address()?)?, move || {
        latest
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .to_string()
    });

    let mut reloaded: Option<Instant> = None;
    while !stop.load(Ordering::Relaxed) || sim.has(NODE, Fault::ImexIgnoresTerm) {
        if reload.swap(false, Ordering::Relaxed)
            && reloaded.is_none_or(|at| at.elapsed() >= RELOAD_WINDOW)
        {
            (addresses, reloaded) = (config.resolve(&names), Some(Instant::now()));
        }
        let mut connections = Map::new();
        for (line, address) in addresses.iter().enumerate() {
            connections.insert(
                line.to_string(),
                json!({"host": names[line], "status": connection(address)}),
            );
            if address.is_some_and(|address| sim.has(&address.to_string(), Fault::Imports)) {
                recovery.add_importer(line)?;
            }
        }
        *report.lock().unwrap_or_else(PoisonError::into_inner) = connections.into();
        sleep(ROUND);
    }
    _ = std::fs::remove_file(recovery.path);
    Ok(())
}

/// Who has imported this node's memory. Only a clean end removes the file, and another nodes file makes it void.
struct Recovery<'a> {
    path: PathBuf,
    map: &'a str,
    importers: BTreeSet<usize>,
}

impl<'a> Recovery<'a> {
    fn read(config: &Config, map: &'a str) -> Self {
        let path = config.root.join(IMEX_RECOVERY_FILE);
        let text = std::fs::read_to_string(&path).unwrap_or_default();
        let (old_map, importers): (String, _) = serde_json::from_str(&text).unwrap_or_default();
        let importers = if old_map == map {
            importers
        } else {
            BTreeSet::new()
        };
        Self {
            path,
            map,
            importers,
        }
    }

    fn add_importer(&mut self, line: usize) -> std::io::Result<()> {
        if !self.importers.insert(line) {
            return Ok(());
        }
        std::fs::create_dir_all(self.path.with_file_name(""))?;
        std::fs::write(&self.path, json!([self.map, self.importers]).to_string())
    }
}

pub fn control(sim: &Sim, args: &[&str]) -> anyhow::Result<()> {
    let ["-c", path, question @ ..] = args else {
        bail!("usage: nvidia-imex-ctl -c <config> -q | -N -j")
    };
    let config = Config::read(sim, path)?;
    match question {
        ["-q"] => {
            fetch(config.command_address()?).context("cannot reach the IMEX daemon")?;
            println!("READY");
        }
        ["-N", "-j"] => println!("{}", survey(sim, &config)?),
        _ => bail!("unknown options {question:?}"),
    }
    Ok(())
}

/// Calls the command port of every line, this node's own included.
fn survey(sim: &Sim, config: &Config) -> anyhow::Result<Value> {
    let (map, port) = (config.map()?, config.command_port()?);
    let names: Vec<&str> = map.lines().collect();
    let invalid = |line: usize| (line.to_string(), json!({"status": "INVALID"}));
    let unknown: Map<_, _> = (0..names.len()).map(invalid).collect();
    let mut nodes = Map::new();
    for (line, address) in config.resolve(&names).into_iter().enumerate() {
        let reply = address
            .filter(|address| !sim.has(&address.to_string(), Fault::CommandPortHidden))
            .and_then(|address| {
                serde_json::from_str::<Value>(&fetch((address, port).into()).ok()?).ok()
            });
        let status = if reply.is_some() {
            "READY"
        } else {
            "UNAVAILABLE"
        };
        let connections = reply.unwrap_or_else(|| unknown.clone().into());
        nodes.insert(
            line.to_string(),
            json!({"host": names[line], "status": status, "connections": connections}),
        );
    }
    let up = nodes.values().all(|node| node["status"] == "READY");
    Ok(json!({"status": if up { "UP" } else { "DEGRADED" }, "nodes": nodes}))
}
