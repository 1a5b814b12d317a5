//! A control plane for one scenario, which has no operator yet.

use anyhow::{Result, anyhow};

use super::{Test, state};
use crate::rig::control_plane::Dra;
use crate::rig::simulated::Simulated;

impl Test<'_, Simulated> {
    /// The namespace there has the name of this test's.
    pub fn alone(&self, steps: impl FnOnce(&Test<Simulated>) -> Result<()>) -> Result<()> {
        self.start_and_run(Dra::AsShipped, &self.kube.namespace, steps)
    }

    /// The same with a choice of DRA's features. The namespace there is `own`.
    pub fn on_a_cluster(
        &self,
        dra: Dra,
        steps: impl FnOnce(&Test<Simulated>) -> Result<()>,
    ) -> Result<()> {
        self.start_and_run(dra, "own", steps)
    }

    fn start_and_run(
        &self,
        dra: Dra,
        namespace: &str,
        steps: impl FnOnce(&Test<Simulated>) -> Result<()>,
    ) -> Result<()> {
        let dir = self.cluster.control.dir.join(&self.kube.namespace);
        let cluster = Simulated::start_with(&dir, dra)?;
        let test = Test {
            kube: cluster.control.kube.new_namespace(namespace)?,
            cluster: &cluster,
        };
        steps(&test)
            .map_err(|error| anyhow!("{error:#}\n\n{}", state(&test.kube, &cluster.control.dir)))
    }
}
