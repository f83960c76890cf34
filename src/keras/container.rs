//! The three forms of a Keras file: an HDF5 file, a zip archive, and a folder with the archive's members.

use super::hdf5::{self, Hdf5};
use super::layer::Version;
use crate::files;
use crate::tensor::release;
use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use rayon::prelude::*;
use serde::Deserialize;
use serde_json::Value as Json;
use std::collections::BTreeSet;
use std::io::{Cursor, Read};
use std::path::{Component, Path, PathBuf};
use zip::{CompressionMethod, ZipArchive};

const CONFIG: &str = "config.json";
const METADATA: &str = "metadata.json";
const WEIGHTS: &str = "model.weights.h5";
const SHARD_MAP: &str = "model.weights.json";
const ZIP_MAGIC: &[u8] = b"PK\x03\x04";
const DAMAGED: &str = "save or download the model again";

/// A Keras file that has been found, and not yet read.
pub struct File {
    /// For a folder, its configuration.
    pub path: PathBuf,
    pub bytes: Bytes,
}

/// The parts of a file.
pub(super) struct Contents {
    pub version: Version,
    pub config: String,
    /// Several, if the weights are sharded.
    pub stores: Vec<Hdf5>,
    /// `None` for an HDF5 file, whose weights are listed by the layers' names.
    pub members: Option<Members>,
}

impl File {
    /// The file that stands for a folder of Keras's, if `path` is one.
    pub fn in_folder(path: &Path) -> Option<PathBuf> {
        [CONFIG, METADATA]
            .iter()
            .all(|name| path.join(name).is_file())
            .then(|| path.join(CONFIG))
    }

    pub fn is_keras(path: &Path, bytes: &Bytes) -> bool {
        let has_config = || {
            ZipArchive::new(Cursor::new(&bytes[..]))
                .is_ok_and(|archive| archive.index_for_name(CONFIG).is_some())
        };
        // A damaged archive can only go by its name.
        let is_named_so = path
            .extension()
            .is_some_and(|extension| extension == "keras");
        bytes.starts_with(hdf5::MAGIC)
            || bytes.starts_with(ZIP_MAGIC) && (is_named_so || has_config())
            || path.ends_with(CONFIG) && path.with_file_name(METADATA).is_file()
    }

    /// A folder's other files.
    pub fn side_files(&self) -> Vec<PathBuf> {
        let folder = self.path.parent().filter(|_| self.path.ends_with(CONFIG));
        let children = folder
            .into_iter()
            .flat_map(|folder| Path::new(".").join(folder).read_dir())
            .flatten()
            .flatten();
        let is_own = |path: &PathBuf| {
            path.extension()
                .is_some_and(|own| own == "h5" || own == "json")
        };
        children.map(|child| child.path()).filter(is_own).collect()
    }

    pub(super) fn contents(&self) -> Result<Contents> {
        if self.bytes.starts_with(hdf5::MAGIC) {
            return self.hdf5_contents();
        }
        let place = if self.bytes.starts_with(ZIP_MAGIC) {
            let archive = ZipArchive::new(Cursor::new(self.bytes.clone()));
            Place::Archive(archive.map_err(|cause| {
                anyhow::anyhow!("it is damaged or cut short: {cause}\n{DAMAGED}")
            })?)
        } else {
            Place::Folder(self.path.with_file_name(""))
        };
        Members {
            place,
            checksums: Checksums::default(),
        }
        .into_contents()
    }

    fn hdf5_contents(&self) -> Result<Contents> {
        let store = open_store(self.bytes.clone())?;
        let attribute = |name| anyhow::Ok(store.strings("", name)?.map(|parts| parts.concat()));
        let Some(config) = attribute("model_config")? else {
            bail!(
                "it holds only weights, and no model\nbuild the model, call load_weights, and then model.save(\"model.keras\")"
            );
        };
        if attribute("backend")?.is_some_and(|backend| backend == "theano")
            && config.contains("Conv")
        {
            crate::error::unsupported!(
                "Theano has trained it, whose convolutions mirror their filters\nload it in Keras 2.3 on TensorFlow, and save it again"
            );
        }
        Ok(Contents {
            version: Version::parse(attribute("keras_version")?.as_deref())?,
            config,
            stores: vec![store],
            members: None,
        })
    }
}

fn open_store(bytes: Bytes) -> Result<Hdf5> {
    Hdf5::open(bytes)
        .map_err(|cause| anyhow::anyhow!("its HDF5 data is damaged: {cause:#}\n{DAMAGED}"))
}

enum Place {
    Archive(ZipArchive<Cursor<Bytes>>),
    Folder(PathBuf),
}

pub(super) struct Members {
    place: Place,
    pub checksums: Checksums,
}

#[derive(Deserialize)]
struct Metadata {
    keras_version: String,
}

#[derive(Deserialize)]
struct ShardMap {
    /// By group: the name of a shard, or a list of them.
    weight_map: serde_json::Map<String, Json>,
}

impl Members {
    fn into_contents(mut self) -> Result<Contents> {
        let config = text_of(&self.required(CONFIG)?);
        let metadata: Metadata =
            serde_json::from_str(&text_of(&self.required(METADATA)?)).context(METADATA)?;
        let mut stores = Vec::new();
        for name in self.store_names()? {
            stores.push(open_store(self.required(&name)?).context(name)?);
        }
        Ok(Contents {
            version: Version::parse(Some(&metadata.keras_version))?,
            config,
            stores,
            members: Some(self),
        })
    }

    fn store_names(&mut self) -> Result<BTreeSet<String>> {
        let Some(map) = self.read(SHARD_MAP)? else {
            return Ok([WEIGHTS.into()].into());
        };
        let map: ShardMap = serde_json::from_str(&text_of(&map)).context(SHARD_MAP)?;
        let shards = map.weight_map.values().flat_map(|own| {
            own.as_array()
                .map_or(std::slice::from_ref(own), Vec::as_slice)
        });
        Ok(shards.filter_map(Json::as_str).map(String::from).collect())
    }

    fn required(&mut self, name: &str) -> Result<Bytes> {
        self.read(name)?
            .with_context(|| format!("it has no {name}\n{DAMAGED}"))
    }

    pub fn read(&mut self, name: &str) -> Result<Option<Bytes>> {
        let archive = match &mut self.place {
            Place::Archive(archive) => archive,
            Place::Folder(folder) => {
                let stays_inside = Path::new(name)
                    .components()
                    .all(|part| matches!(part, Component::Normal(_)));
                ensure!(
                    stays_inside,
                    "the name '{name}' leads out of the model's folder"
                );
                let path = folder.join(name);
                return path.is_file().then(|| files::map(&path)).transpose();
            }
        };
        let Some(index) = archive.index_for_name(name) else {
            return Ok(None);
        };
        let whole = archive.clone().into_inner().into_inner();
        let damaged = || format!("its {name} is damaged");
        let mut member = archive.by_index(index).with_context(damaged)?;

        if member.compression() != CompressionMethod::Stored {
            let size = member.size();
            crate::budget::admit_constants(size, 0)?;
            let mut bytes = Vec::new();
            (&mut member)
                .take(size.saturating_add(1))
                .read_to_end(&mut bytes)
                .with_context(damaged)?;
            return Ok(Some(bytes.into()));
        }
        let start = member.data_start().with_context(damaged)? as usize;
        let end = start.saturating_add(member.size() as usize);
        ensure!(end <= whole.len(), damaged());
        let data = whole.slice(start..end);
        self.checksums.0.push(Checksum {
            member: name.into(),
            data: data.clone(),
            expected: member.crc32(),
        });
        Ok(Some(data))
    }
}

pub(super) fn text_of(bytes: &[u8]) -> String {
    encoding_rs::UTF_8.decode(bytes).0.into_owned()
}

/// The members that were handed out in place, to be checked while the graph is worked on.
#[derive(Default)]
pub struct Checksums(Vec<Checksum>);

struct Checksum {
    member: String,
    data: Bytes,
    expected: u32,
}

impl Checksums {
    pub fn verify(self) -> Result<()> {
        const PIECE_BYTES: usize = 4 << 20;
        let of_piece = |piece: &[u8]| {
            let mut hasher = crc32fast::Hasher::new();
            hasher.update(piece);
            release(piece);
            hasher
        };
        for Checksum {
            member,
            data,
            expected,
        } in self.0
        {
            let pieces: Vec<_> = data.par_chunks(PIECE_BYTES).map(of_piece).collect();
            let mut whole = crc32fast::Hasher::new();
            pieces.iter().for_each(|piece| whole.combine(piece));
            ensure!(
                whole.finalize() == expected,
                "its {member} fails its checksum\n{DAMAGED}"
            );
        }
        Ok(())
    }
}
