//! The `tf2lite` command.

/// A graph is very many small objects, on which the system's allocator would spend a third of a conversion.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    tf2lite::main(std::env::args_os().collect()).into()
}
