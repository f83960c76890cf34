//! Generates Rust from the declarations in `schema/`.

mod fbs;
mod metadata;
mod protos;
mod tflite;

use std::{env, error::Error, fs, path::PathBuf};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=schema");
    let out = PathBuf::from(env::var("OUT_DIR")?);

    let declarations =
        fs::read_to_string("schema/tflite.fbs")? + &fs::read_to_string("schema/internal.fbs")?;
    fs::write(
        out.join("schema.rs"),
        tflite::generate(&fbs::parse(&declarations)),
    )?;

    let declarations = fs::read_to_string("schema/metadata.fbs")?;
    fs::write(
        out.join("metadata.rs"),
        metadata::generate(&fbs::parse(&declarations)),
    )?;

    let descriptors = protox::compile(["tensorflow.proto"], ["schema"])?;
    fs::write(
        out.join("descriptors.rs"),
        protos::descriptors(&descriptors.file[0]),
    )?;
    // Every attribute of every node takes the room of the largest kind that is not boxed.
    let mut config = prost_build::Config::new();
    config
        .bytes(["."])
        .boxed(".tensorflow.AttrValue.value.tensor")
        .boxed(".tensorflow.AttrValue.value.list");
    config.compile_fds(descriptors)?;
    Ok(())
}
