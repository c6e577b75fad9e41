fn main() -> Result<(), Box<dyn std::error::Error>> {
    let file = "worker.proto";
    println!("cargo::rerun-if-changed={file}");
    tonic_prost_build::configure()
        .emit_rerun_if_changed(false)
        .bytes(".")
        .compile_fds(protox::compile([file], ["."])?)?;
    Ok(())
}
