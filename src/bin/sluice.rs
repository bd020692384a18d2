//! The `sluice` command. It lives in the library, so that it runs the same code as the layer.

fn main() -> std::process::ExitCode {
    tower_sluice::cli::main()
}
