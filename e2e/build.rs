fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=../proto");
    Ok(tonic_prost_build::configure().compile_fds(protox::compile(
        [
            "device_plugin.proto",
            "dra.proto",
            "plugin_registration.proto",
            "pod_resources.proto",
        ],
        ["../proto"],
    )?)?)
}
