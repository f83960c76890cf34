//! Feeds every reader, and the whole conversion, seeded damage. Any answer will do but a panic, an internal error or a
//! hang. `docs/limits.md` tells how to run it for longer.

mod damage;
mod graphs;
mod jobs;
mod keras;
mod tflite;
mod trials;

use super::random::Random;
use crate::data::Batch;
use crate::error::Error;
use crate::flexbuffer::Flex;
use crate::tf::{Located, proto};
use crate::{Options, Source, text};
use bytes::Bytes;
use damage::damaged;
use jobs::Job;
use prost::Message;
use std::io::{Cursor, Write};
use std::path::{Path, PathBuf};
use std::{env, fs};
use trials::fuzz;
use zip::CompressionMethod;

const LARGEST_SEED: u64 = 64 << 10;
const SEGNET: &str = "models/segnet";
const SSD: &str = "models/ssd";
const TEXT_GRAPH: &str = include_str!("mutation/seed.pbtxt");

#[test]
fn text_graphs() {
    let marked = format!("\u{feff}{TEXT_GRAPH}");
    let utf16 = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let seeds = [TEXT_GRAPH.into(), TEXT_GRAPH.into(), utf16];
    fuzz("text_graphs", 300, &seeds, damaged, convert_graph);
}

#[test]
fn binary_graphs() {
    fuzz("binary_graphs", 300, &graph_seeds(), damaged, convert_graph);
}

#[test]
fn graph_structure() {
    let seeds = graph_seeds();
    let mutate = |seed: &[u8], random: &mut Random| {
        let mut graph = proto::Graph::decode(seed).unwrap();
        graphs::mutate(&mut graph, random);
        graph.encode_to_vec()
    };
    fuzz("graph_structure", 500, &seeds, mutate, convert_graph);
}

#[test]
fn saved_model_structure() {
    let mutate = |seed: &[u8], random: &mut Random| {
        let mut model = proto::SavedModel::decode(seed).unwrap();
        graphs::mutate(model.meta_graphs[0].graph_def.as_mut().unwrap(), random);
        model.encode_to_vec()
    };
    fuzz_part("saved_model_structure", 30, "saved_model.pb", mutate);
}

#[test]
fn checkpoint_index() {
    fuzz_part(
        "checkpoint_index",
        200,
        "variables/variables.index",
        damaged_index,
    );
}

/// The checksum of the only data block is mostly made right again, or it would hide the parser behind it.
fn damaged_index(seed: &[u8], random: &mut Random) -> Vec<u8> {
    const FOOTER_BYTES: usize = 48;
    const CHECKSUM_BYTES: usize = 4;
    if random.below(4) == 0 {
        return damaged(seed, random);
    }

    // The footer starts with the offset of the block that follows the data.
    let mut footer = &seed[seed.len() - FOOTER_BYTES..];
    let next_block = prost::encoding::decode_varint(&mut footer).unwrap() as usize;
    let data_len = next_block - CHECKSUM_BYTES;

    let mut index = damaged(&seed[..data_len], random);
    index.resize(data_len, 0);
    index.extend(masked_checksum(&index).to_le_bytes());
    index.extend(&seed[next_block..]);
    index
}

/// As LevelDB stores it.
fn masked_checksum(bytes: &[u8]) -> u32 {
    crc32c::crc32c(bytes)
        .rotate_right(15)
        .wrapping_add(0xa282_ead8)
}

#[test]
fn tflite_files() {
    fuzz("tflite_files", 300, &tflite_seeds(), damaged, convert_file);
}

#[test]
fn tflite_structure() {
    fuzz(
        "tflite_structure",
        300,
        &tflite_seeds(),
        tflite::mutated,
        convert_file,
    );
}

fn tflite_seeds() -> Vec<Vec<u8>> {
    let converted = |source: Source| source.convert(&Options::default()).unwrap().to_bytes();
    let mut seeds = extra_seeds("tflite");
    seeds.push(converted(Source::from_bytes(TEXT_GRAPH.into()).unwrap()));
    for model in [SEGNET, SSD] {
        seeds.push(converted(Source::open(model).unwrap()));
    }
    seeds
}

#[test]
fn stablehlo_text() {
    let seeds = [
        vec![include_bytes!("mutation/seed.mlir").to_vec()],
        extra_seeds("mlir"),
    ]
    .concat();
    fuzz("stablehlo_text", 500, &seeds, damaged, convert_file);
}

#[test]
fn stablehlo_bytecode() {
    let seeds = [
        vec![include_bytes!("mutation/seed.mlirbc").to_vec()],
        extra_seeds("mlirbc"),
    ]
    .concat();
    fuzz("stablehlo_bytecode", 500, &seeds, damaged, convert_file);
}

fn convert_file(bytes: Vec<u8>) -> Result<(), Error> {
    Job::for_input(&bytes).run(&Source::from_bytes(bytes)?, Options::default())
}

#[test]
fn flexbuffers() {
    let seeds: Vec<_> = (0..50)
        .map(|seed| super::formats::random_flex(&mut Random::new(seed), 3).encode())
        .collect();
    fuzz("flexbuffers", 2000, &seeds, damaged, |bytes| {
        Flex::decode(&bytes).map(drop).map_err(Error::from_internal)
    });
}

#[test]
fn numpy_files() {
    let seeds = [
        npy("<f4", "False"),
        npy(">c8", "True"),
        npy("<U2", "True"),
        npy("|b1", "False"),
        npz(CompressionMethod::Stored),
        npz(CompressionMethod::Deflated),
    ];
    fuzz("numpy_files", 1000, &seeds, damaged, |bytes| {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, bytes).unwrap();
        Batch::read(file.path())
            .map(drop)
            .map_err(Error::from_internal)
    });
}

#[test]
fn ir_text() {
    let mut seeds = Vec::new();
    for file in files_below(Path::new("converter-tests/files")) {
        let content = fs::read_to_string(file).unwrap();
        seeds.extend(content.split("==== ").skip(1).filter_map(case_input));
    }

    fuzz("ir_text", 1000, &seeds, damaged, |bytes| {
        let module = text::parse(&String::from_utf8_lossy(&bytes)).map_err(Error::from_internal)?;
        text::print(&module);
        Ok(())
    });
}

/// What stands between a file test's title and its expected result.
fn case_input(case: &str) -> Option<Vec<u8>> {
    let (_title, body) = case.split_once('\n')?;
    body.split("---- ").next().map(Vec::from)
}

fn npy(descr: &str, fortran_order: &str) -> Vec<u8> {
    let header =
        format!("{{'descr': '{descr}', 'fortran_order': {fortran_order}, 'shape': (2, 3), }}\n");
    let mut file = b"\x93NUMPY\x01\0".to_vec();
    file.extend((header.len() as u16).to_le_bytes());
    file.extend(header.as_bytes());
    file.extend([1; 48]);
    file
}

fn npz(method: CompressionMethod) -> Vec<u8> {
    let options = zip::write::SimpleFileOptions::default().compression_method(method);
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    archive.start_file("x.npy", options).unwrap();
    archive.write_all(&npy("<f4", "False")).unwrap();
    archive.finish().unwrap().into_inner()
}

fn graph_seeds() -> Vec<Vec<u8>> {
    let mut seeds = extra_seeds("pb");
    seeds.retain(|seed| proto::Graph::decode(&seed[..]).is_ok_and(|graph| !graph.node.is_empty()));

    let transcoded = Located::new("seed".into(), Bytes::from(TEXT_GRAPH)).unwrap();
    seeds.push(transcoded.bytes.into());
    seeds
}

fn extra_seeds(extension: &str) -> Vec<Vec<u8>> {
    let Some(folder) = env::var_os("TF2LITE_FUZZ_SEEDS") else {
        return Vec::new();
    };

    let mut seeds = Vec::new();
    for file in files_below(folder.as_ref()) {
        let len = file.metadata().map_or(0, |metadata| metadata.len());
        if file.extension().is_some_and(|own| own == extension) && (1..=LARGEST_SEED).contains(&len)
        {
            seeds.push(fs::read(file).unwrap());
        }
    }
    seeds
}

fn files_below(path: &Path) -> Vec<PathBuf> {
    let Ok(children) = path.read_dir() else {
        return vec![path.into()];
    };
    let mut files: Vec<_> = children
        .flatten()
        .flat_map(|child| files_below(&child.path()))
        .collect();
    files.sort();
    files
}

/// Asks for every result that nothing reads, so that a graph with several is not refused at once.
fn convert_graph(bytes: Vec<u8>) -> Result<(), Error> {
    let nodes = proto::Graph::decode(&bytes[..]).unwrap_or_default().node;
    let is_read = |name: &str| {
        nodes
            .iter()
            .flat_map(|node| &node.input)
            .any(|input| input.trim_start_matches('^').split(':').next() == Some(name))
    };
    let ends = nodes
        .iter()
        .filter(|node| node.op != "NoOp" && !is_read(&node.name));
    let outputs = ends.map(|node| node.name.clone()).collect();
    let options = Options {
        outputs,
        allow_flex: bytes.len().is_multiple_of(4),
        ..Options::default()
    };
    Job::for_input(&bytes).run(&Source::from_bytes(bytes)?, options)
}

/// Mutates one file of a SavedModel.
fn fuzz_part(
    name: &str,
    rounds: usize,
    part: &'static str,
    mutate: impl Fn(&[u8], &mut Random) -> Vec<u8>,
) {
    let model = Path::new(SEGNET);
    let seeds = [fs::read(model.join(part)).unwrap()];
    fuzz(name, rounds, &seeds, mutate, move |bytes| {
        let copy = copy_of(model);
        fs::write(copy.path().join(part), &bytes).unwrap();
        Job::for_input(&bytes).run(&Source::open(copy.path())?, Options::default())
    });
}

fn copy_of(model: &Path) -> tempfile::TempDir {
    let copy = tempfile::tempdir().unwrap();
    fs::create_dir(copy.path().join("variables")).unwrap();
    for file in files_below(model) {
        let relative = file.strip_prefix(model).unwrap();
        fs::copy(&file, copy.path().join(relative)).unwrap();
    }
    copy
}

fn pick<'a, T>(choices: &'a [T], random: &mut Random) -> &'a T {
    &choices[random.below(choices.len())]
}

/// An extent that leaves a tensor near the limit of its elements, or past it.
fn huge_size(random: &mut Random) -> i32 {
    3 << (12 + random.below(18))
}
