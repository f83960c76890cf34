//! The `tf2lite` command.

mod cli;
#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod heap;

fn main() -> std::process::ExitCode {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    heap::prepare();
    cli::main(std::env::args_os().collect()).into()
}
