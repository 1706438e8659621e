//! The `perfmap-gen` program.

fn main() -> std::process::ExitCode {
    perfmap_gen::cli::main()
}
