//! Feeds every reader, and the whole conversion, seeded damage. Any answer will do but a panic, an internal error or a
//! hang. `docs/limits.md` tells how to run it for longer.

mod graphs;

use super::random::Random;
use crate::data::Batch;
use crate::error::{Error, ErrorKind};
use crate::flexbuffer::Flex;
use crate::tf::{Located, proto};
use crate::{Options, Source, Stage, text};
use bytes::Bytes;
use prost::Message;
use std::collections::BTreeMap;
use std::io::{Cursor, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant, SystemTime};
use std::{env, fs};

const PATIENCE: Duration = Duration::from_secs(20);
const LARGEST_SEED: u64 = 64 << 10;
const MODELS: [&str; 3] = ["models/digits", "models/segnet", "models/ssd"];
const TEXT_GRAPH: &str = include_str!("mutation/seed.pbtxt");

#[test]
fn text_graphs() {
    let wide = [0xfeff]
        .into_iter()
        .chain(TEXT_GRAPH.encode_utf16())
        .flat_map(u16::to_le_bytes)
        .collect();
    fuzz(
        "text_graphs",
        300,
        &[TEXT_GRAPH.into(), TEXT_GRAPH.into(), wide],
        damaged,
        convert_graph,
    );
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
    // The checksum of the only data block is made right again, or it would hide the parser behind it.
    let mutate = |seed: &[u8], random: &mut Random| {
        if random.below(4) == 0 {
            return damaged(seed, random);
        }
        let end =
            prost::encoding::decode_varint(&mut &seed[seed.len() - 48..]).unwrap() as usize - 4;
        let mut index = damaged(&seed[..end], random);
        index.resize(end, 0);
        let checksum = crc32c::crc32c(&index)
            .rotate_right(15)
            .wrapping_add(0xa282_ead8);
        [&index, &checksum.to_le_bytes()[..], &seed[end + 4..]].concat()
    };
    fuzz_part("checkpoint_index", 200, "variables/variables.index", mutate);
}

#[test]
fn tflite_files() {
    let converted = |source: Source| source.convert(&Options::default()).unwrap().to_bytes();
    let mut seeds = extra_seeds("tflite");
    seeds.push(converted(Source::from_bytes(TEXT_GRAPH.into()).unwrap()));
    seeds.extend(
        MODELS[1..]
            .iter()
            .map(|model| converted(Source::open(model).unwrap())),
    );
    fuzz("tflite_files", 300, &seeds, damaged, |bytes| {
        let source = Source::from_bytes(bytes)?;
        source.graph_text(&Options::default())?;
        store(&source, &Options::default())
    });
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
    let array = |descr: &str, fortran: &str| {
        let header =
            format!("{{'descr': '{descr}', 'fortran_order': {fortran}, 'shape': (2, 3), }}\n");
        [
            b"\x93NUMPY\x01\0",
            &[header.len() as u8, 0][..],
            header.as_bytes(),
            &[1; 48],
        ]
        .concat()
    };
    let archive = |method| {
        let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
        archive
            .start_file(
                "x.npy",
                zip::write::SimpleFileOptions::default().compression_method(method),
            )
            .unwrap();
        archive.write_all(&array("<f4", "False")).unwrap();
        archive.finish().unwrap().into_inner()
    };
    let mut seeds = vec![
        array("<f4", "False"),
        array(">c8", "True"),
        array("<U2", "True"),
        array("|b1", "False"),
    ];
    seeds.extend(
        [
            zip::CompressionMethod::Stored,
            zip::CompressionMethod::Deflated,
        ]
        .map(archive),
    );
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
    let cases = |file: PathBuf| {
        let content = fs::read_to_string(file).unwrap();
        let input = |case: &str| Some(case.split_once('\n')?.1.split("---- ").next()?.into());
        content
            .split("==== ")
            .skip(1)
            .filter_map(input)
            .collect::<Vec<Vec<u8>>>()
    };
    let seeds: Vec<_> = files_below(Path::new("converter-tests/files"))
        .into_iter()
        .flat_map(cases)
        .collect();
    fuzz("ir_text", 1000, &seeds, damaged, |bytes| {
        text::parse(&String::from_utf8_lossy(&bytes))
            .map(|module| drop(text::print(&module)))
            .map_err(Error::from_internal)
    });
}

fn graph_seeds() -> Vec<Vec<u8>> {
    let mut seeds = extra_seeds("pb");
    seeds.retain(|seed| proto::Graph::decode(&seed[..]).is_ok_and(|graph| !graph.node.is_empty()));
    seeds.push(
        Located::new("seed".into(), Bytes::from(TEXT_GRAPH))
            .unwrap()
            .bytes
            .into(),
    );
    seeds
}

fn extra_seeds(extension: &str) -> Vec<Vec<u8>> {
    let files =
        env::var_os("TF2LITE_FUZZ_SEEDS").map_or(Vec::new(), |folder| files_below(folder.as_ref()));
    let is_seed = |file: &PathBuf| {
        file.extension().is_some_and(|own| own == extension)
            && file
                .metadata()
                .is_ok_and(|metadata| (1..=LARGEST_SEED).contains(&metadata.len()))
    };
    files
        .into_iter()
        .filter(is_seed)
        .map(|file| fs::read(file).unwrap())
        .collect()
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
    store(&Source::from_bytes(bytes)?, &options)
}

/// A model may rightly be huge, and computing its weights would then pass for a hang.
fn store(source: &Source, options: &Options) -> Result<(), Error> {
    let model = source.convert(options)?;
    if model.report().bytes > 1 << 24 {
        return Ok(());
    }
    Source::from_bytes(model.to_bytes())?
        .dump(&Options::default(), Stage::Legalize)
        .map(drop)
        .map_err(|error| {
            Error::new(
                ErrorKind::Internal,
                format!("the result does not read back: {error}"),
            )
        })
}

/// Mutates one file of a SavedModel.
fn fuzz_part(
    name: &str,
    rounds: usize,
    part: &'static str,
    mutate: impl Fn(&[u8], &mut Random) -> Vec<u8>,
) {
    let model = Path::new(MODELS[1]);
    fuzz(
        name,
        rounds,
        &[fs::read(model.join(part)).unwrap()],
        mutate,
        move |bytes| {
            let copy = tempfile::tempdir().unwrap();
            fs::create_dir(copy.path().join("variables")).unwrap();
            for file in files_below(model) {
                fs::copy(&file, copy.path().join(file.strip_prefix(model).unwrap())).unwrap();
            }
            fs::write(copy.path().join(part), bytes).unwrap();
            store(&Source::open(copy.path())?, &Options::default())
        },
    );
}

fn damaged(seed: &[u8], random: &mut Random) -> Vec<u8> {
    const NUMBERS: [&str; 6] = [
        "0",
        "-1",
        "7",
        "2147483647",
        "4294967296",
        "9223372036854775807",
    ];
    let mut bytes = seed.to_vec();
    for _ in 0..1 + random.below(3) {
        let (at, from, len) = (
            random.below(bytes.len() + 1),
            random.below(seed.len()),
            1 + random.below(16),
        );
        let Some(&byte) = bytes.get(at) else { continue };
        let (end, word) = (
            (at + len).min(bytes.len()),
            at / 4 * 4..(at / 4 * 4 + 4).min(bytes.len()),
        );
        match random.below(16) {
            0 => bytes.truncate(at),
            1 => drop(bytes.drain(at..end)),
            2 => drop(bytes.splice(at..at, seed[from..].iter().take(len).copied())),
            3..=5 => drop(bytes.splice(
                word,
                pick(&[0, 1, 2, 5, -1, i32::MAX, i32::MIN], random).to_le_bytes(),
            )),
            6..=9 if byte.is_ascii_digit() => {
                drop(bytes.splice(at..=at, pick(&NUMBERS, random).bytes()))
            }
            6..=9 => bytes[at] = byte.wrapping_add(*pick(&[1, 255], random)),
            10..=12 => bytes[at] = seed[from],
            _ => bytes[at] ^= 1 << random.below(8),
        }
    }
    bytes
}

fn pick<'a, T>(choices: &'a [T], random: &mut Random) -> &'a T {
    &choices[random.below(choices.len())]
}

/// Runs `rounds` fixed trials, or new ones for `TF2LITE_FUZZ_SECONDS`. Keeps one input for each distinct fault.
fn fuzz(
    name: &str,
    rounds: usize,
    seeds: &[Vec<u8>],
    mutate: impl Fn(&[u8], &mut Random) -> Vec<u8>,
    read: impl Fn(Vec<u8>) -> Result<(), Error> + Send + Sync + 'static,
) {
    let seconds = env::var("TF2LITE_FUZZ_SECONDS")
        .ok()
        .map(|text| text.parse::<u64>().expect("a number of seconds"));
    let mut random = Random::new(seconds.map_or(1, |_| {
        SystemTime::UNIX_EPOCH.elapsed().unwrap().as_nanos() as u64
    }));
    let (read, start, folder) = (Arc::new(read), Instant::now(), Path::new("target/mutation"));
    let (mut faults, mut trials, mut accepted) = (BTreeMap::new(), 0, 0);
    fs::create_dir_all(folder).unwrap();
    while seconds.map_or(trials < rounds, |seconds| {
        start.elapsed().as_secs() < seconds
    }) {
        trials += 1;
        let input = mutate(pick(seeds, &mut random).as_slice(), &mut random);
        // Running out of memory or stack ends the process, so the input is stored first.
        fs::write(folder.join(format!("{name}-last")), &input).unwrap();
        let (read, (sender, receiver)) = (read.clone(), mpsc::channel());
        std::thread::spawn(move || sender.send(read(input)));
        let outcome = receiver.recv_timeout(PATIENCE);
        accepted += usize::from(matches!(outcome, Ok(Ok(()))));
        let fault = match &outcome {
            Ok(Err(error)) if error.kind() == ErrorKind::Internal => error.to_string(),
            Ok(_) => continue,
            Err(mpsc::RecvTimeoutError::Disconnected) => "a panic".into(),
            Err(mpsc::RecvTimeoutError::Timeout) => "a hang".into(),
        };
        faults
            .entry(fault.replace(char::is_numeric, ""))
            .or_insert_with(|| {
                let kept = folder.join(format!("{name}-{trials}"));
                fs::rename(folder.join(format!("{name}-last")), &kept).unwrap();
                format!("{}: {fault}", kept.display())
            });
        if matches!(outcome, Err(mpsc::RecvTimeoutError::Timeout)) {
            break;
        }
    }
    println!(
        "{name}: {trials} trials in {:.0?}, of which {accepted} were accepted",
        start.elapsed()
    );
    assert!(
        faults.is_empty(),
        "{}",
        Vec::from_iter(faults.into_values()).join("\n")
    );
    assert!(
        0 < accepted && accepted < trials,
        "the mutations are too harsh or too mild to test anything"
    );
}
