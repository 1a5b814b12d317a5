//! The node's accelerators: the threads that call their drivers, and what comes of the answers.

pub mod health;
pub mod idle;
pub mod inventory;
pub mod monitor;
pub mod vanished;
