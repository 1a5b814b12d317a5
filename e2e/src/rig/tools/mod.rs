//! The programs that the rig runs. It takes each from `KUBEBUILDER_ASSETS` or PATH if a new enough one is
//! there, else from conda-forge, Debian or its makers, into a cache folder.

mod fetch;

pub struct Package {
    name: &'static str,
    version: &'static str,
    programs: &'static [&'static str],
    /// The argument that prints the version of an installed copy, and the oldest that will do.
    installed: Option<(&'static str, (u32, u32))>,
    conda: bool,
    /// The Debian package, and how its version begins. Debian replaces point releases in place.
    debian: Option<(&'static str, &'static str)>,
    /// The download and the makers' checksum file, where `{v}`, `{arch}`, `{machine}` and `{program}` are filled in.
    release: Option<(&'static str, &'static str)>,
}

const KUBERNETES: Package = Package {
    name: "",
    version: "1.34.3",
    programs: &[],
    installed: Some(("--version", (1, 33))),
    conda: true,
    debian: None,
    release: Some((
        "https://dl.k8s.io/release/v{v}/bin/linux/{arch}/{program}",
        "{program}.sha256",
    )),
};
pub const SERVER: Package = Package {
    name: "kubernetes-server",
    programs: &[
        "kube-apiserver",
        "kube-controller-manager",
        "kube-scheduler",
    ],
    ..KUBERNETES
};
pub const KUBELET: Package = Package {
    name: "kubernetes-node",
    programs: &["kubelet"],
    ..KUBERNETES
};
pub const KUBECTL: Package = Package {
    name: "kubernetes-client",
    programs: &["kubectl"],
    installed: Some(("version --client", (1, 33))),
    ..KUBERNETES
};
pub const ETCD: Package = Package {
    name: "etcd",
    version: "3.4.16",
    programs: &["etcd"],
    installed: Some(("--version", (3, 4))),
    conda: true,
    debian: Some(("etcd-server", "3.5.")),
    release: Some((
        "https://github.com/etcd-io/etcd/releases/download/v{v}/etcd-v{v}-linux-{arch}.tar.gz",
        "SHA256SUMS",
    )),
};
/// 1.7 is the first with CDI.
pub const CONTAINERD: Package = Package {
    name: "containerd",
    version: "1.7.24",
    programs: &["containerd", "containerd-shim-runc-v2", "ctr"],
    installed: Some(("--version", (1, 7))),
    conda: false,
    debian: Some(("containerd", "1.7.")),
    release: Some((
        "https://github.com/containerd/containerd/releases/download/v{v}/containerd-{v}-linux-{arch}.tar.gz",
        "containerd-{v}-linux-{arch}.tar.gz.sha256sum",
    )),
};
pub const RUNC: Package = Package {
    name: "runc",
    version: "1.4.1",
    programs: &["runc"],
    installed: Some(("--version", (1, 1))),
    conda: true,
    debian: Some(("runc", "1.1.")),
    release: Some((
        "https://github.com/opencontainers/runc/releases/download/v{v}/runc.{arch}",
        "runc.sha256sum",
    )),
};
pub const CNI: Package = Package {
    name: "cni-plugins",
    version: "1.3.0",
    programs: &["bridge", "host-local", "loopback"],
    installed: None,
    conda: true,
    debian: Some(("containernetworking-plugins", "1.1.")),
    release: Some((
        "https://github.com/containernetworking/plugins/releases/download/v{v}/cni-plugins-linux-{arch}-v{v}.tgz",
        "cni-plugins-linux-{arch}-v{v}.tgz.sha256",
    )),
};
pub const BUILDAH: Package = Package {
    name: "buildah",
    version: "1.43.0",
    programs: &["buildah"],
    installed: Some(("--version", (1, 28))),
    conda: true,
    debian: None,
    release: None,
};
pub const BUSYBOX: Package = Package {
    name: "busybox",
    version: "1.37.0",
    programs: &["busybox"],
    installed: Some(("--help", (1, 35))),
    conda: false,
    debian: Some(("busybox-static", "1:1.37.")),
    release: None,
};

pub const HELM: Package = Package {
    name: "kubernetes-helm",
    version: "4.2.0",
    programs: &["helm"],
    installed: Some(("version --short", (4, 0))),
    conda: true,
    debian: None,
    release: Some((
        "https://get.helm.sh/helm-v{v}-linux-{arch}.tar.gz",
        "helm-v{v}-linux-{arch}.tar.gz.sha256sum",
    )),
};
pub const PROMETHEUS: Package = Package {
    name: "prometheus",
    version: "2.53.3",
    programs: &["prometheus"],
    installed: Some(("--version", (2, 34))),
    conda: false,
    debian: Some(("prometheus", "2.53.")),
    release: Some((
        "https://github.com/prometheus/prometheus/releases/download/v{v}/prometheus-{v}.linux-{arch}.tar.gz",
        "sha256sums.txt",
    )),
};
pub const PROMTOOL: Package = Package {
    name: "promtool",
    programs: &["promtool"],
    debian: Some(("promtool", "2.53.")),
    ..PROMETHEUS
};

pub const TMUX: Package = Package {
    name: "tmux",
    version: "3.6a",
    programs: &["tmux"],
    installed: Some(("-V", (3, 2))),
    conda: true,
    debian: None,
    release: None,
};

pub const ACTIONLINT: Package = Package {
    name: "actionlint",
    version: "1.7.12",
    programs: &["actionlint"],
    installed: Some(("--version", (1, 7))),
    conda: true,
    debian: None,
    release: Some((
        "https://github.com/rhysd/actionlint/releases/download/v{v}/actionlint_{v}_linux_{arch}.tar.gz",
        "actionlint_{v}_checksums.txt",
    )),
};

pub const MDBOOK: Package = Package {
    name: "mdbook",
    version: "0.5.2",
    programs: &["mdbook"],
    installed: Some(("--version", (0, 4))),
    conda: true,
    debian: None,
    release: None,
};

pub const SYFT: Package = Package {
    name: "syft",
    version: "1.44.0",
    programs: &["syft"],
    installed: Some(("--version", (1, 0))),
    conda: true,
    debian: None,
    release: Some((
        "https://github.com/anchore/syft/releases/download/v{v}/syft_{v}_linux_{arch}.tar.gz",
        "syft_{v}_checksums.txt",
    )),
};

pub const CARGO_DENY: Package = Package {
    name: "cargo-deny",
    version: "0.19.0",
    programs: &["cargo-deny"],
    installed: Some(("--version", (0, 18))),
    conda: true,
    debian: None,
    release: Some((
        "https://github.com/EmbarkStudios/cargo-deny/releases/download/{v}/cargo-deny-{v}-{machine}-unknown-linux-musl.tar.gz",
        "cargo-deny-{v}-{machine}-unknown-linux-musl.tar.gz.sha256",
    )),
};
