use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::metrics::MetricType;
use tokio::sync::watch;

use super::state::State;

/// Reads the state at each scrape, so that a device that has gone leaves no series behind.
pub struct Devices(pub watch::Receiver<State>);

impl fmt::Debug for Devices {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Devices")
    }
}

impl Collector for Devices {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let state = self.0.borrow();
        let help = "1 for a healthy device; 0, with the reason, for an unhealthy one.";
        let mut family = encoder.encode_descriptor("device_healthy", help, None, MetricType::Gauge)?;
        state.devices.iter().try_for_each(|device| {
            let fault = state.health.fault(&device.id);
            let vendor = format!("{:?}", device.vendor).to_lowercase();
            let labels = [
                ("device", device.id.as_str()),
                ("vendor", &vendor),
                ("reason", fault.map_or("", |fault| &fault.reason)),
            ];
            family.encode_family(&labels)?.encode_gauge(&i64::from(fault.is_none()))
        })
    }
}
