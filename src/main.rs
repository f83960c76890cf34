//! The `tf2lite` command.

mod cli;

fn main() -> std::process::ExitCode {
    grow_heap_in_large_steps();
    cli::main(std::env::args_os().collect()).into()
}

/// By default glibc grows a thread's heap page by page, which costs a large graph a fifth of its time.
fn grow_heap_in_large_steps() {
    // SAFETY: these calls only set numbers inside the allocator, and no other thread runs yet.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    unsafe {
        libc::mallopt(libc::M_TOP_PAD, 8 << 20);
        libc::mallopt(libc::M_MMAP_THRESHOLD, 16 << 20);
    }
}
