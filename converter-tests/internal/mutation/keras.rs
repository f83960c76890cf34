//! Damage to Keras files. An archive's checksums would hide the readers behind it, so its parts are also damaged in a
//! folder.

use super::damage::damaged;
use super::trials::fuzz;
use super::{Job, Random, extra_seeds, pick};
use crate::{Options, Source};
use serde_json::{Value, json};
use std::fs;
use std::io::{Cursor, Read};

const SAMPLE: &[u8] = include_bytes!("../../../models/digits.keras");
const CONFIG: &str = "config.json";
const WEIGHTS: &str = "model.weights.h5";

#[test]
fn keras_files() {
    let seeds = [
        vec![SAMPLE.to_vec()],
        extra_seeds("keras"),
        extra_seeds("h5"),
    ]
    .concat();
    // Damage to a part of an archive fails its checksum. Only the directory at the end has bytes that may change.
    let mutate = |seed: &[u8], random: &mut Random| {
        let kept = if random.below(2) == 0 {
            0
        } else {
            seed.len().saturating_sub(256)
        };
        [&seed[..kept], &damaged(&seed[kept..], random)].concat()
    };
    fuzz("keras_files", 100, &seeds, mutate, super::convert_file);
}

#[test]
fn keras_weights() {
    let seeds = [part(SAMPLE, WEIGHTS).unwrap()];
    fuzz("keras_weights", 200, &seeds, damaged, |weights| {
        convert_folder(SAMPLE, WEIGHTS, &weights)
    });
}

/// An input is an archive, a new configuration for it, and that configuration's length.
#[test]
fn keras_configurations() {
    let mut seeds = [vec![SAMPLE.to_vec()], extra_seeds("keras")].concat();
    seeds.retain(|archive| part(archive, CONFIG).is_some());
    let mutate = |archive: &[u8], random: &mut Random| {
        let mut config: Value =
            serde_json::from_slice(&part(archive, CONFIG).unwrap()).unwrap_or_default();
        for _ in 0..=random.below(3) {
            replace_a_value(&mut config, random);
        }
        let text = config.to_string();
        [archive, text.as_bytes(), &(text.len() as u32).to_le_bytes()].concat()
    };
    fuzz("keras_configurations", 300, &seeds, mutate, |bytes| {
        let (rest, len) = bytes.split_last_chunk().unwrap();
        let (archive, config) = rest.split_at(rest.len() - u32::from_le_bytes(*len) as usize);
        convert_folder(archive, CONFIG, config)
    });
}

fn replace_a_value(config: &mut Value, random: &mut Random) {
    let mut pointers = Vec::new();
    list_pointers(config, String::new(), &mut pointers);
    let odd = json!([
        null,
        true,
        false,
        0,
        1,
        -1,
        2,
        7,
        -9,
        65536,
        i32::MAX,
        i64::MAX,
        i64::MIN,
        0.5,
        "",
        "same",
        "channels_first",
        "int32",
        [],
        [0],
        [1, 2, 3],
        [-1, -1],
        [null, null],
        [[1, 0]],
        {}
    ]);
    let replacement = match random.below(3) {
        0 => config
            .pointer(pick(&pointers, random).as_str())
            .cloned()
            .unwrap_or_default(),
        _ => pick(odd.as_array().unwrap(), random).clone(),
    };
    if let Some(value) = config.pointer_mut(pick(&pointers, random).as_str()) {
        *value = replacement;
    }
}

fn list_pointers(value: &Value, pointer: String, all: &mut Vec<String>) {
    for (key, item) in value.as_object().into_iter().flatten() {
        if !key.ends_with("initializer") {
            list_pointers(item, format!("{pointer}/{key}"), all);
        }
    }
    for (index, item) in value.as_array().into_iter().flatten().enumerate() {
        list_pointers(item, format!("{pointer}/{index}"), all);
    }
    all.push(pointer);
}

fn part(archive: &[u8], name: &str) -> Option<Vec<u8>> {
    let mut content = Vec::new();
    let mut archive = zip::ZipArchive::new(Cursor::new(archive)).ok()?;
    archive.by_name(name).ok()?.read_to_end(&mut content).ok()?;
    Some(content)
}

fn convert_folder(archive: &[u8], changed: &str, content: &[u8]) -> Result<(), crate::Error> {
    let folder = tempfile::tempdir().unwrap();
    for name in [CONFIG, WEIGHTS, "metadata.json"] {
        fs::write(
            folder.path().join(name),
            part(archive, name).unwrap_or_default(),
        )
        .unwrap();
    }
    fs::write(folder.path().join(changed), content).unwrap();
    Job::for_input(content).run(&Source::open(folder.path())?, Options::default())
}
