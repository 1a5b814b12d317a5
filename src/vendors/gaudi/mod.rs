//! Intel's Gaudi cards.

mod driver;
mod hlml;
mod injection;
mod runtime;

use std::path::Path;
use std::sync::Arc;

use super::injection::{CdiSource, ContainerRuntime, Edits, Method};
use super::options::{Injection, NodeOptions};
use super::{Backend, Device, Driver, Findings};
use crate::api::node_devices::{DeviceStatus, NodeDevicesStatus};

pub struct Gaudi;

impl Backend for Gaudi {
    fn noun(&self) -> &'static str {
        "Gaudi"
    }

    fn node_prefix(&self) -> &'static str {
        "/dev/accel/"
    }

    fn load(&self, options: &NodeOptions) -> Result<Option<Arc<dyn Driver>>, String> {
        Ok(driver::Cards::load(options)?.map(|driver| Arc::new(driver) as _))
    }

    /// The images bring their own libraries, so variables and device nodes always work. Under plain runc only CDI
    /// runs the hook for the network ports.
    fn methods(
        &self,
        options: &NodeOptions,
        runtime: Option<&ContainerRuntime>,
    ) -> Result<Vec<Method>, String> {
        let is_set_up_for_cdi = runtime
            .is_some_and(|runtime| runtime.has_cdi && runtime.default.is_plain())
            && runtime::hook(options).is_some()
            && runtime::is_in_cdi_mode(&options.host.root()) == Ok(true);
        Ok(if is_set_up_for_cdi {
            vec![Method::Cdi, Method::Env]
        } else {
            vec![Method::Env]
        })
    }

    fn runtime_word(&self) -> &'static str {
        "habana"
    }

    fn edits(&self, options: &NodeOptions, method: Method, cards: &[Device], all: bool) -> Edits {
        injection::edits(&options.host.root(), method, cards, all)
    }

    fn cdi_kind<'a>(&self, _options: &'a NodeOptions) -> &'a str {
        injection::CDI_KIND
    }

    fn cdi_file(&self) -> &'static str {
        "oarlock-gaudi.json"
    }

    fn cdi_source(&self, options: &NodeOptions, cards: &[&Device], _output: &Path) -> CdiSource {
        CdiSource::Spec(injection::spec(options, cards))
    }

    fn labels(
        &self,
        first: &DeviceStatus,
        cards: &[&DeviceStatus],
        _status: &NodeDevicesStatus,
    ) -> Vec<(String, String)> {
        vec![
            ("habana.ai/gaudi.product".into(), first.product.clone()),
            ("habana.ai/gaudi.count".into(), cards.len().to_string()),
            (
                "habana.ai/gaudi.memory".into(),
                first.memory_mib.to_string(),
            ),
        ]
    }

    fn is_own_plugin(&self, socket: &str) -> bool {
        socket.contains("habana")
    }

    fn link_name(&self, links: usize) -> String {
        if links > 1 { "pair" } else { "quad" }.into()
    }

    fn examine(
        &self,
        options: &NodeOptions,
        _cards: &[Device],
        _runtime: Option<&ContainerRuntime>,
        findings: &mut Findings,
    ) {
        let Some(hook) = runtime::hook(options) else {
            findings.found("Gaudi hook", "not installed");
            return findings.fix("Install Intel's container runtime, or containers will not get the cards' network ports.");
        };
        findings.found("Gaudi hook", hook.display());
        match runtime::is_in_cdi_mode(&options.host.root()) {
            Ok(false) if options.injection == Injection::Cdi => findings.fix(format!(
                "Set mode = \"cdi\" under [habana-container-runtime] in {}, or containers will not get the cards' network ports.",
                runtime::CONFIG
            )),
            Ok(_) => {}
            Err(error) => findings.fix(format!("{error}.")),
        }
    }
}
