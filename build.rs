fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let files = protox::compile(
        [
            "device_plugin.proto",
            "dra.proto",
            "plugin_registration.proto",
            "pod_resources.proto",
            "runtime.proto",
        ],
        ["proto"],
    )?;
    Ok(tonic_prost_build::configure()
        .btree_map(".")
        .compile_fds(files)?)
}
