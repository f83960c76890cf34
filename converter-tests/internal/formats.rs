//! What tf2lite writes it reads back, and it copes with what others write.

use super::random::Random;
use crate::data::Batch;
use crate::flexbuffer::Flex;
use crate::ir::{Attrs, Module, OpId, Origin, STATED_VERSION};
use crate::schema::Code;
use crate::tflite::Image;
use crate::{ErrorKind, Options, Source, text, tflite};
use std::io::Write;

pub fn random_flex(random: &mut Random, depth: usize) -> Flex {
    let integer = |random: &mut Random| (random.below(255) as i64 - 127) << random.below(57);
    let float = |random: &mut Random| integer(random) as f64 / [4.0, 3.0][random.below(2)];
    let len = random.below(5);
    match random.below(if depth == 0 { 7 } else { 12 }) {
        0 => Flex::Null,
        1 => Flex::Bool(random.below(2) == 0),
        2 => Flex::Int(integer(random)),
        3 => Flex::Float(float(random)),
        4 => Flex::String(
            (0..len * len * len * len)
                .map(|_| random.below(256) as u8)
                .collect(),
        ),
        5 => Flex::Ints((0..len).map(|_| integer(random)).collect()),
        6 => Flex::Floats((0..len).map(|_| float(random)).collect()),
        7 | 8 => Flex::Vector((0..len).map(|_| random_flex(random, depth - 1)).collect()),
        _ => Flex::map(
            (0..len).map(|_| ("é".repeat(random.below(9)), random_flex(random, depth - 1))),
        ),
    }
}

#[test]
fn flexbuffers_round_trip() {
    for seed in 0..2000 {
        let value = random_flex(&mut Random::new(seed), 4);
        assert_eq!(Flex::decode(&value.encode()).unwrap(), value, "seed {seed}");
    }
}

#[test]
fn the_layout_for_huge_files_reads_back_equal() {
    let source = r#"entry "key" = 0 ("x") -> ("y")
        graph "main" (%x: float32[3001, 3]) {
          %a = ADD(%x, float32[3001, 3]{...})
          %b = MUL(%a, float32[3]{1, 2, 3})
          %c = SUB(%b, float32[3001, 1]{...})
          return %c
        }"#;
    let module = text::parse(source).unwrap();
    let inline = read_back(&tflite::write_with_limit(&module, u64::MAX).unwrap());
    let outside = read_back(&tflite::write_with_limit(&module, 0).unwrap());

    let is_marked = |module: &Module| {
        module
            .metadata
            .iter()
            .any(|(name, _)| name == "buffer_location")
    };
    assert!(is_marked(&outside) && !is_marked(&inline));
    let constants = |module: &Module| -> Vec<_> {
        let graph = &module.graphs[0];
        graph
            .ops()
            .map(|op| graph.as_constant(op.inputs[1]).unwrap().bytes())
            .collect()
    };
    assert!(constants(&outside) == constants(&module));
    assert_eq!(text::print(&outside), text::print(&inline));
}

fn bytes_of(image: &Image) -> Vec<u8> {
    let mut bytes = Vec::new();
    image.write_in_order(&mut bytes).unwrap();
    bytes
}

/// Also checks that both ways of writing give the same file.
fn read_back(image: &Image) -> Module {
    let bytes = bytes_of(image);
    let file = tempfile::NamedTempFile::new().unwrap();
    image.write_in_parallel(file.as_file()).unwrap();
    assert!(
        std::fs::read(&file).unwrap() == bytes,
        "the two ways of writing differ"
    );

    tflite::read(bytes.into()).unwrap().module
}

/// Such ops are opaque, and no rewrite may rely on their form.
#[test]
fn ops_that_lack_operands_or_results_pass_the_optimizer() {
    for (code, operands, results) in [
        (Code::Transpose, 1, 1),
        (Code::Transpose, 0, 1),
        (Code::Add, 2, 0),
    ] {
        let mut module = text::parse(
            r#"entry = 0 ("x") -> ("y") graph "main" (%x: float32[2, 3]) { return %x }"#,
        )
        .unwrap();
        let graph = &mut module.graphs[0];
        let x = graph.inputs[0];
        let attrs = Attrs::default().with(STATED_VERSION, 1);
        let facts = vec![graph.fact(x).clone(); results];
        let id = graph.insert(
            OpId::RETURN,
            code,
            &vec![x; operands],
            attrs,
            facts,
            Origin::default(),
        );
        let output = *graph.op(id).outputs.first().unwrap_or(&x);
        graph.set_outputs(&[output]);

        let bytes = bytes_of(&tflite::write(&module).unwrap());
        let source = Source::from_bytes(bytes).unwrap();
        let outcome = source.convert(&Options::default());
        assert_ne!(
            outcome.err().map(|error| error.kind()),
            Some(ErrorKind::Internal),
            "{code}"
        );
    }
}

#[test]
fn a_flipped_bit_in_an_npz_file_is_noticed() {
    let mut archive = zip::ZipWriter::new(std::io::Cursor::new(Vec::new()));
    let stored =
        zip::write::SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored);
    archive.start_file("x.npy", stored).unwrap();
    archive
        .write_all(b"\x93NUMPY\x01\0\x1f\0{'descr': '|u1', 'shape': (1,)}~")
        .unwrap();
    let mut bytes = archive.finish().unwrap().into_inner();

    let file = tempfile::NamedTempFile::new().unwrap();
    let read = |bytes: &[u8]| {
        std::fs::write(&file, bytes).unwrap();
        Batch::read(file.path()).map(drop)
    };
    read(&bytes).unwrap();

    let element = bytes.windows(2).position(|pair| pair == b"}~").unwrap() + 1;
    bytes[element] ^= 1;
    let message = read(&bytes).unwrap_err().to_string();
    assert!(message.contains("'x' is damaged"));
}
