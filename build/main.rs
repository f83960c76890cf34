//! Generates Rust from the declarations in `schema/`.

mod fbs;
mod metadata;
mod protos;
mod tflite;

use std::error::Error;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=schema");
    let out = PathBuf::from(env::var("OUT_DIR")?);

    generate_tflite(&out)?;
    generate_metadata(&out)?;
    generate_protos(&out)
}

fn generate_tflite(out: &Path) -> io::Result<()> {
    let mut source = fs::read_to_string("schema/tflite.fbs")?;
    source += &fs::read_to_string("schema/internal.fbs")?;
    let code = tflite::generate(&fbs::parse(&source));
    fs::write(out.join("schema.rs"), code)
}

fn generate_metadata(out: &Path) -> io::Result<()> {
    let source = fs::read_to_string("schema/metadata.fbs")?;
    let code = metadata::generate(&fbs::parse(&source));
    fs::write(out.join("metadata.rs"), code)
}

fn generate_protos(out: &Path) -> Result<(), Box<dyn Error>> {
    let descriptors = protox::compile(["tensorflow.proto"], ["schema"])?;
    let code = protos::descriptors(&descriptors.file[0]);
    fs::write(out.join("descriptors.rs"), code)?;

    let mut config = prost_build::Config::new();
    config.bytes(["."]);
    // Every attribute of every node takes the room of the largest kind that is not boxed.
    config.boxed(".tensorflow.AttrValue.value.tensor");
    config.boxed(".tensorflow.AttrValue.value.list");
    config.compile_fds(descriptors)?;
    Ok(())
}
