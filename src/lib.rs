//! Oarlock is a program. Its interfaces are its command line and its Kubernetes API, and not this crate.

mod agent;
mod api;
mod cli;
mod client;

mod controllers;
#[cfg(test)]
mod fuzz;
mod host;
mod keeper;
mod model;
mod scheduler;
mod telemetry;
mod timers;
mod vendors;

pub use cli::main;
